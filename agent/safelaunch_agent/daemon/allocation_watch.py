"""The head asks SLURM for the time left and about preemption, and has the job requeued."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping

from safelaunch_agent.daemon.announcer import Announcer
from safelaunch_agent.daemon.requeueing import requeue
from safelaunch_agent.model.events import NodeEvent, Preempted, Signalled
from safelaunch_agent.model.incidents import Verdict
from safelaunch_agent.model.instructions import Requeue, Say
from safelaunch_agent.model.job_history import Requeued
from safelaunch_agent.model.job_spec import SlurmJob
from safelaunch_agent.model.wording import some_of
from safelaunch_agent.recovery.time_limit import LONGEST_POLL, TimeLimit
from safelaunch_agent.slurm import commands
from safelaunch_agent.slurm.commands import SlurmError
from safelaunch_agent.system.tasks import first_of, in_thread, spawn


class AllocationWatch:
    def __init__(self, job: SlurmJob, say: Callable[[str], None]) -> None:
        self._job = job
        self._say = say
        self._limit = TimeLimit(job)
        self._end = (
            math.inf if job.end_time is None else time.monotonic() + job.end_time - time.time()
        )
        self._asked_at = -math.inf
        self._complained = False

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    async def warn_in_time(self, post: Callable[[NodeEvent], None]) -> None:
        while self._job.warn_before:
            await self._ask_for_end()  # also just before the warning, in case the limit has grown
            step = self._limit.look(self.seconds_left)
            if step.notice:
                self._say(step.notice)
            if step.warning:
                post(step.warning)
            await asyncio.sleep(step.next_look)

    async def report_preemption(self, post: Callable[[Preempted], None]) -> None:
        """After a SIGTERM. That looks like any other, and a job's variables never tell of it."""
        if not commands.can_run("squeue"):
            return
        try:
            if grace := await in_thread(commands.preemption_grace, self._job.id):
                post(Preempted(grace))
        except SlurmError as error:
            self._say(f"warning: cannot learn whether the job is preempted: {error}")

    def refresh_soon(self) -> None:
        if time.monotonic() - self._asked_at > LONGEST_POLL:
            spawn(self._ask_for_end())

    def note_signals(self, counts: Mapping[int, int]) -> None:
        self._limit.note_signals(counts, time.monotonic())

    async def requeue_if_due(
        self, verdict: Verdict, stop: asyncio.Future[Signalled], announcer: Announcer
    ) -> bool:
        """If it returns True, SLURM's SIGTERM follows."""
        step = self._limit.after_job(verdict, stop.done(), time.monotonic())
        if isinstance(step, Say):
            self._say(step.text)

        async def is_due() -> bool:
            """Not if it has been cancelled, or survivors have requeued it."""
            facts = await first_of(asyncio.shield(stop), self._await_facts())
            ours = "RUNNING", self._job.requeues
            return not isinstance(facts, Signalled) and (facts.state, facts.requeues) == ours

        if not isinstance(step, Requeue) or not await is_due():
            return False
        bad, why = announcer.bad_nodes, str(verdict.root_cause or "the time limit was near")
        self._say(step.notice + (f", without {some_of(bad)}" if bad else ""))
        announcer.note_requeue(why, verdict)
        await announcer.finish()  # before SLURM's SIGTERM can hit the command
        return await requeue(self._job.id, Requeued(why), is_due, announcer, self._say)

    async def _await_facts(self) -> commands.JobFacts:
        """To leave while the controller is out of reach would be to end the job for good."""
        while True:
            try:
                return await in_thread(commands.job_facts, self._job.id)
            except SlurmError as error:
                self._say(f"waiting for SLURM, to have the job requeued: {error}")
                await asyncio.sleep(LONGEST_POLL)

    async def _ask_for_end(self) -> None:
        self._asked_at = time.monotonic()
        if not commands.can_run("squeue"):
            return
        try:
            left = await in_thread(commands.seconds_left, self._job.id)
            self._end = time.monotonic() + left
        except SlurmError as error:
            if self._job.warn_before and not self._complained:
                self._say(f"warning: cannot learn when the allocation ends: {error}")
            self._complained = True
