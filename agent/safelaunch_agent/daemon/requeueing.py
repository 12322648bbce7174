"""Has SLURM requeue the job, without its bad nodes. The head does that, or else a survivor."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from functools import cache, partial
from typing import NoReturn, TypeVar

from safelaunch_agent.model.job_spec import JobSpec, Recovery
from safelaunch_agent.model.notices import Sayer, warning
from safelaunch_agent.model.slurm_states import JOB_POLL, NodesWanted
from safelaunch_agent.model.wording import counted, some_of
from safelaunch_agent.recovery import requeue
from safelaunch_agent.recovery.time_limit import TOLD_TO_STOP
from safelaunch_agent.slurm import commands
from safelaunch_agent.slurm.answers import Needs, NoAnswer, SlurmError
from safelaunch_agent.system.tasks import first_of, in_thread, within

T = TypeVar("T")

TRIES = 3  # SLURM also refuses a job that is only between two states
FIRST_PAUSE = 1.0
TIME_AFTER_STOP = 3.0  # for SLURM's answer: the signal may be that of our own requeue


class NotRequeued(Exception):
    """Its text says why, and can follow "since"."""


def find_other_nodes(
    job_id: str, recovery: Recovery, bad: Collection[str], least: int
) -> tuple[Needs, NodesWanted, NodesWanted | None]:
    """What the job has asked for, and what it could get without the `bad` ones. It blocks."""
    job = commands.job(job_id)
    old, needs = job.nodes_wanted(recovery.allocated), job.needs(recovery.allocated)
    partitions = cache(partial(commands.partitions, job))

    def can_serve(new: NodesWanted) -> bool:
        return commands.can_serve(partitions(), needs, old, new)

    return needs, old, requeue.choose_nodes(old, recovery.nodes, bad, least, can_serve)


class Requeueing:
    """It waits for as long as the controller is away: to leave would be to end the job for good."""

    def __init__(
        self,
        spec: JobSpec,
        bad: Collection[str],
        check: Callable[[], Awaitable[None]],
        stop: asyncio.Event,
        say: Sayer,
    ) -> None:
        """`check` raises if the requeue is no longer due: a job that was cancelled must stay so."""
        assert spec.slurm_job
        self._job = spec.slurm_job
        self._recovery = spec.recovery
        self._least = spec.rendezvous.min_nodes
        self._bad = bad
        self._check = check
        self._stop = stop
        self._say = say
        self._pause = FIRST_PAUSE
        self._ask_for_other_nodes: Callable[[], None] | None = None

    async def prepare(self) -> None:
        """Finds out whether the job could run again."""
        while True:
            try:
                await self.unless_stopped(self._check())
                if self._recovery and self._bad:
                    planning = in_thread(self._plan, self._recovery)
                    self._ask_for_other_nodes = await self.unless_stopped(planning)
                return
            except NoAnswer as error:
                await self._wait_after(error)

    async def carry_out(self) -> None:
        await self._request()
        try:
            if self._ask_for_other_nodes:
                await in_thread(self._ask_for_other_nodes)
        except SlurmError as error:
            self._say(warning(f"SLURM did not exclude {some_of(self._bad)}: {error}"))

    async def unless_stopped(self, work: Awaitable[T], after: float = 0.0) -> T:
        async def stop() -> NoReturn:
            await self._stop.wait()
            await asyncio.sleep(after)
            raise NotRequeued(TOLD_TO_STOP)

        return await first_of(work, stop())

    def _plan(self, recovery: Recovery) -> Callable[[], None] | None:
        """In doubt SLURM is told nothing. The next allocation keeps the bad nodes out by itself."""
        without = f"without {some_of(self._bad)}"
        try:
            needs, old, new = find_other_nodes(self._job.id, recovery, self._bad, self._least)
        except NoAnswer:
            raise
        except SlurmError as error:
            doubt = f"cannot learn whether the job can do {without} ({error})"
            self._say(warning(f"{doubt}, so its exclusions stay as they are"))
            return None
        if new is None:
            raise NotRequeued(f"SLURM has no {counted(self._least, 'node')} for the job {without}")
        if new.count < old.count:
            fewer = f"asking for {counted(new.count, 'node')}"
            self._say(f"{fewer}, since SLURM has no {old.count} for the job {without}")
        return partial(commands.ask_for, self._job.id, needs, old, new)

    async def _request(self) -> None:
        refusals = 0
        while True:
            try:
                await self.unless_stopped(self._check())
                request = in_thread(commands.requeue, self._job.id)
                await self.unless_stopped(request, after=TIME_AFTER_STOP)
                return
            except NotRequeued:
                if not (self._stop.is_set() and await self._has_happened()):
                    raise
                return
            except NoAnswer as error:
                if await self._has_happened():
                    return
                await self._wait_after(error)
            except SlurmError as error:
                if (refusals := refusals + 1) == TRIES:
                    raise NotRequeued(f"SLURM refuses: {error}") from None
                await self.unless_stopped(asyncio.sleep(FIRST_PAUSE))

    async def _has_happened(self) -> bool:
        """It may be only the answer that is lost, or late."""
        try:
            job = await within(TIME_AFTER_STOP, in_thread(commands.job, self._job.id))
            return job.requeues != self._job.requeues
        except (SlurmError, TimeoutError):
            return False

    async def _wait_after(self, error: NoAnswer) -> None:
        self._say(f"waiting for SLURM, to have the job requeued: {error}")
        await self.unless_stopped(asyncio.sleep(self._pause))
        self._pause = min(2 * self._pause, JOB_POLL)
