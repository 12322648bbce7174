"""The head's part in `safelaunch-ctl`: it carries requests out, and gathers the nodes' answers."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from safelaunch_agent.daemon import job_views
from safelaunch_agent.daemon.allocation_watch import AllocationWatch
from safelaunch_agent.daemon.slow_jobs import SlowJobs
from safelaunch_agent.head import ctl_requests
from safelaunch_agent.head.coordinator import Coordinator
from safelaunch_agent.model import profile
from safelaunch_agent.model.ctl_messages import CtlQuery, CtlRequest, JobAnswer, NodeAnswer, Verb
from safelaunch_agent.model.events import Fault, Signalled
from safelaunch_agent.model.messages import Downward
from safelaunch_agent.model.time_use import STATUS_SECONDS
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import spawn, wait_at_most, with_pauses


@dataclass
class _Round:
    awaited: set[str]
    answers: dict[str, NodeAnswer] = field(default_factory=dict)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class CtlOnHead:
    def __init__(
        self,
        coordinator: Coordinator,
        allocation: AllocationWatch | None,
        slow: SlowJobs,
        send: Callable[[str, Downward], None],
        act: Callable[[Signalled | Fault], None],
    ) -> None:
        self._allocation = allocation
        self._coordinator = coordinator
        self._slow = slow
        self._send = send
        self._act = act
        self._rounds: dict[str, _Round] = {}

    def receive(self, message: CtlRequest | NodeAnswer) -> None:
        phase = self._coordinator.state.phase
        if isinstance(message, NodeAnswer):
            if (round_ := self._rounds.get(message.id)) and message.node_id in round_.awaited:
                round_.answers[message.node_id] = message
                if len(round_.answers) == len(round_.awaited):
                    round_.complete.set()
        elif not self._coordinator.state.trusts(message.node_id):
            self._send(message.node_id, JobAnswer(message.id, error=ctl_requests.NOT_FROM_A_SPARE))
        elif message.verb in (Verb.STATUS, Verb.STACKS, Verb.PROFILE):
            spawn(self._gather(message))
        elif refusal := ctl_requests.refusal(message, phase, self._coordinator.is_paused):
            self._send(message.node_id, JobAnswer(message.id, error=refusal))
        else:
            self._send(message.node_id, JobAnswer(message.id, phase.value))
            if event := ctl_requests.event_for(message, HOST):
                self._act(event)

    async def _gather(self, request: CtlRequest) -> None:
        placed = self._coordinator.state.roster.placed
        round_ = self._rounds[request.id] = _Round({each.node.id for each in placed})
        asked_for = min(max(request.number / 1000, 0), profile.LONGEST_PROFILE)
        seconds = {Verb.STATUS: STATUS_SECONDS, Verb.PROFILE: asked_for}.get(request.verb, 0.0)
        query = CtlQuery(
            request.id,
            request.verb,
            round(1000 * seconds),
            profile.stacks_for_each(len(placed)),
            wants_times=not self._slow.has_judged,
        )
        async for node_id in with_pauses(round_.awaited):
            self._send(node_id, query)
        if self._allocation and request.verb is Verb.STATUS:
            self._allocation.refresh_soon()
        if round_.awaited:
            pace = self._coordinator.state.roster.pace
            await wait_at_most(round_.complete, seconds + pace.time_for_ctl)
        self._rounds.pop(request.id, None)
        left = self._allocation.seconds_left if self._allocation else math.inf
        answer = await job_views.for_ctl(self._coordinator, self._slow, query, round_.answers, left)
        if self._coordinator.state.trusts(request.node_id):  # the job may have started without it
            self._send(request.node_id, answer)
