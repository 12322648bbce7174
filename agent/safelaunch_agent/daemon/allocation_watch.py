"""The head asks SLURM for the time left and about preemption, and has the job requeued."""

import asyncio
import math
import shutil
import signal
import time
from collections.abc import Awaitable, Callable

from safelaunch_agent.model.events import NodeEvent, Preempted, Signalled
from safelaunch_agent.model.incidents import Verdict
from safelaunch_agent.model.instructions import Requeue, Say
from safelaunch_agent.model.job_spec import SlurmJob
from safelaunch_agent.recovery.time_limit import LONGEST_POLL, TimeLimit
from safelaunch_agent.slurm import commands
from safelaunch_agent.slurm.commands import SlurmError
from safelaunch_agent.system.tasks import in_thread, spawn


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

    async def report_preemption(
        self, first_stop: Awaitable[Signalled], post: Callable[[Preempted], None]
    ) -> None:
        """Its SIGTERM looks like any other, and a job's variables never tell of it."""
        stop = await first_stop
        if stop.number != signal.SIGTERM or not shutil.which("squeue"):
            return
        try:
            if grace := await in_thread(commands.preemption_grace, self._job.id):
                post(Preempted(grace))
        except SlurmError as error:
            self._say(f"warning: cannot learn whether the job is preempted: {error}")

    def refresh_soon(self) -> None:
        if time.monotonic() - self._asked_at > LONGEST_POLL:
            spawn(self._ask_for_end())

    def note_signal(self) -> None:
        self._limit.note_signal(time.monotonic())

    async def requeue_if_due(self, verdict: Verdict, stopped: bool) -> bool:
        """If it returns True, SLURM's SIGTERM follows."""
        step = self._limit.after_job(verdict, stopped, time.monotonic())
        if isinstance(step, Say):
            self._say(step.text)
        try:
            # One that was cancelled meanwhile must stay so.
            if isinstance(step, Requeue) and await in_thread(commands.is_running, self._job.id):
                self._say(step.notice)
                await in_thread(commands.requeue, self._job.id)
                return True
        except SlurmError as error:
            self._say(f"warning: SLURM did not requeue the job: {error}; submit it with --requeue")
        return False

    async def _ask_for_end(self) -> None:
        self._asked_at = time.monotonic()
        if not shutil.which("squeue"):
            return
        try:
            left = await in_thread(commands.seconds_left, self._job.id)
            self._end = time.monotonic() + left
        except SlurmError as error:
            if self._job.warn_before and not self._complained:
                self._say(f"warning: cannot learn when the allocation ends: {error}")
            self._complained = True
