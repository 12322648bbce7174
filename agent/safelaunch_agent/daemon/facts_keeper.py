"""Keeps a node's facts up to date, and has each change go to the head with the next status."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.model.messages import NodeStatus
from safelaunch_agent.model.set_up import NodeFacts
from safelaunch_agent.model.timeouts import LAST_MOMENT
from safelaunch_agent.probes import node_facts
from safelaunch_agent.probes.link_watch import LinkWatch
from safelaunch_agent.process.rank_process import RankProcess
from safelaunch_agent.system import clock
from safelaunch_agent.system.tasks import in_thread, within

T = TypeVar("T")

BEATS_BETWEEN_LOOKS = 10


class FactsKeeper:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._gathered: NodeFacts | None = None
        self._links: LinkWatch | None = None
        self._sent: NodeFacts | None = None

    async def gather(self) -> None:
        """Again after each attempt, and on a spare: a user may mend the script meanwhile."""
        self._gathered = await _briefly(node_facts.gather, self._spec) or self._gathered

    async def watch_links(self, ranks: Sequence[RankProcess]) -> None:
        """For one attempt."""
        self._links = None
        interval = BEATS_BETWEEN_LOOKS * self._spec.timeouts.beat_interval
        while True:
            with contextlib.suppress(OSError):  # as when the descriptors have run out
                await self._look_at_links(ranks)
            await asyncio.sleep(interval - time.monotonic() % interval)  # we wake for beats then

    async def _look_at_links(self, ranks: Sequence[RankProcess]) -> None:
        if self._links:
            pids = [pid for rank in ranks if rank.uses_nccl and (pid := rank.script_pid)]
            await in_thread(self._links.look, clock.now(), pids)
        else:
            self._links = await in_thread(LinkWatch, clock.now())

    async def conclude_attempt(self) -> None:
        if self._links:
            await _briefly(self._links.look, clock.now(), ())
        await self.gather()

    def add_news(self, status: NodeStatus, has_heard_head: bool) -> NodeStatus:
        """Until the head has answered, any status may be the first that reaches it."""
        if not (facts := self._gathered):
            return status
        facts = replace(facts, address=status.node.address, head_address=status.node.head_address)
        if links := self._links:
            facts = replace(facts, troubles=links.troubles, ethernet_rate=links.ethernet_rate)
        is_news, self._sent = facts != self._sent or not has_heard_head, facts
        return replace(status, facts=facts) if is_news else status


async def _briefly(look: Callable[..., T], *arguments: object) -> T | None:
    """A file system or an adapter that hangs must not hold the job."""
    with contextlib.suppress(OSError):  # which a timeout is too
        return await within(LAST_MOMENT, in_thread(look, *arguments))
    return None
