"""Warns the ranks before the allocation ends, and requeues a job that heeded the warning."""

import asyncio
import math
import shutil
import time
from collections.abc import Callable

from safelaunch_agent.runtime import slurm_commands
from safelaunch_agent.runtime.slurm_commands import SlurmError
from safelaunch_agent.runtime.spec import SlurmJob
from safelaunch_agent.runtime.tasks import in_thread, spawn

SHORTEST_POLL, LONGEST_POLL = 3.0, 30.0
TIME_TO_START = 20.0  # before a script has its handler, the warning would kill it
OUTSIDE_WARNING_LASTS = 900.0  # a script that goes on for longer has not ended because of it


class TimeLimit:
    """SLURM's own `--signal` was rejected: it may come a minute early or late."""

    def __init__(self, job: SlurmJob, say: Callable[[str], None]) -> None:
        self._job = job
        self._say = say
        self._end = (
            math.inf if job.end_time is None else time.monotonic() + job.end_time - time.time()
        )
        self._complained = self._warned = False
        self._signalled_at = self._asked_at = -math.inf

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    async def watch(self, warn: Callable[[], None]) -> None:
        if not (lead := self._job.warn_before):
            return
        poll = min(max(lead / 20, SHORTEST_POLL), LONGEST_POLL)
        await self.ask_for_end()
        if self.seconds_left <= lead:
            self._say(f"warning: the job starts with less time left than --warn-before {lead:g}")
            await asyncio.sleep(min(self.seconds_left / 2, TIME_TO_START))
        while True:
            await self.ask_for_end()  # also just before the warning, in case the limit has grown
            until_warning = self.seconds_left - lead
            if until_warning <= 1 and not self._warned:
                self._say(
                    f"the allocation ends in {max(self.seconds_left, 0):.0f} s; sending SIGUSR1"
                )
                warn()
            self._warned = until_warning <= (poll if self._warned else 1)
            await asyncio.sleep(poll if self._warned else min(poll, until_warning))

    def refresh_soon(self) -> None:
        if time.monotonic() - self._asked_at > LONGEST_POLL:
            spawn(self.ask_for_end())

    async def ask_for_end(self) -> None:
        self._asked_at = time.monotonic()
        if not shutil.which("squeue"):
            return
        try:
            left = await in_thread(slurm_commands.seconds_left, self._job.id)
            self._end = time.monotonic() + left
        except SlurmError as error:
            if self._job.warn_before and not self._complained:
                self._say(f"warning: cannot learn when the allocation ends: {error}")
            self._complained = True

    def note_signal(self) -> None:
        self._signalled_at = time.monotonic()

    async def requeue(self) -> bool:
        """For a job that ended well after a SIGUSR1. If this succeeds, SLURM's SIGTERM follows."""
        job = self._job
        recent = self._warned or time.monotonic() - self._signalled_at < OUTSIDE_WARNING_LASTS
        if job.max_requeues is None or not recent:
            return False
        if job.requeues >= job.max_requeues:
            self._say(f"warning: not requeued, since --max-requeues is {job.max_requeues}")
            return False
        try:
            if await in_thread(slurm_commands.state_of, job.id) != "RUNNING":  # cancelled meanwhile
                return False
            self._say(f"requeueing job {job.id} ({job.requeues + 1} of {job.max_requeues})")
            await in_thread(slurm_commands.run, "scontrol", "requeue", job.id)
        except SlurmError as error:
            self._say(f"warning: SLURM did not requeue the job: {error}; submit it with --requeue")
            return False
        return True
