"""The head asks SLURM for the time left and about preemption, and has the job requeued."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from safelaunch_agent.daemon.announcer import Announcer
from safelaunch_agent.daemon.requeueing import NotRequeued, Requeueing
from safelaunch_agent.daemon.stop_signals import StopSignals
from safelaunch_agent.model.events import LimitNear, Preempted
from safelaunch_agent.model.incidents import Verdict
from safelaunch_agent.model.job_history import Requeued, allocations_that_saved
from safelaunch_agent.model.job_spec import JobSpec, SlurmJob
from safelaunch_agent.model.notices import Sayer, warning
from safelaunch_agent.model.slurm_states import JOB_POLL, QueueState
from safelaunch_agent.model.timeouts import LAST_MOMENT, TIME_TO_ANSWER
from safelaunch_agent.model.wording import some_of
from safelaunch_agent.output import history_folder
from safelaunch_agent.recovery.time_limit import (
    LEFT_TO_SLURM,
    PREEMPTED,
    REQUEUED_BY_OTHERS,
    TimeLimit,
    drops_preempted_jobs,
)
from safelaunch_agent.slurm import commands, config
from safelaunch_agent.slurm.answers import NoAnswer, ShownJob, SlurmError
from safelaunch_agent.system.tasks import in_thread, spawn, within


class AllocationWatch:
    def __init__(self, spec: JobSpec, announcer: Announcer, stops: StopSignals, say: Sayer) -> None:
        assert spec.slurm_job
        self._spec = spec
        job = spec.slurm_job
        self._announcer = announcer
        self._stops = stops
        self._say = say
        self._limit = TimeLimit(job)
        self._end = (
            math.inf if job.end_time is None else time.monotonic() + job.end_time - time.time()
        )
        self._asked_at = -math.inf
        self._preemption: asyncio.Task[object] | None = None
        self._others_requeue = ""
        self._complaints: set[str] = set()

    @property
    def _job(self) -> SlurmJob:
        return self._limit.job

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    async def warn_in_time(
        self, post: Callable[[LimitNear], None], is_stopping: Callable[[], bool]
    ) -> None:
        while self._job.warn_before:
            # Also just before the warning, in case the limit has grown.
            await asyncio.wait([spawn(self._ask_for_end())], timeout=TIME_TO_ANSWER)
            if is_stopping():  # a preemption moves the end, and a signal now could cut a save
                return
            step = self._limit.look(self.seconds_left)
            if step.notice:
                self._say(step.notice)
            if step.news:
                post(step.news)
            await asyncio.sleep(step.next_look)

    def look_for_preemption(self, post: Callable[[Preempted], None] | None) -> None:
        """After a SIGTERM. A job's variables tell neither of that nor of another's requeue."""

        async def look() -> None:
            try:
                job = await in_thread(commands.job, self._job.id)
                if job.requeues != self._job.requeues:
                    self._others_requeue = REQUEUED_BY_OTHERS
                elif grace := job.preemption_grace:
                    if post:
                        post(Preempted(grace))
                    if job.may_requeue:
                        await self._note_preemption(job)
            except SlurmError as error:
                self._complain("whether the job is preempted", error)

        if commands.can_ask():
            self._preemption = spawn(asyncio.wait([spawn(look())], timeout=TIME_TO_ANSWER))

    async def _note_preemption(self, job: ShownJob) -> None:
        release = await in_thread(commands.release)
        if self._job.max_requeues is not None:
            self._limit.note_preemption(release)
        if drops_preempted_jobs(release):
            return
        if await in_thread(config.requeues_preempted_jobs, job.partition):
            self._others_requeue = PREEMPTED

    async def others_requeue(self) -> str:
        """Why the job will run again though we have not asked for that; empty if it will not."""
        if self._preemption:
            await self._preemption
        return self._others_requeue

    def refresh_soon(self) -> None:
        if not self._job.warn_before and time.monotonic() - self._asked_at > JOB_POLL:
            spawn(self._ask_for_end())

    def note_signals(self, counts: Mapping[int, int]) -> None:
        self._limit.note_signals(counts, time.monotonic())

    async def judge(self, verdict: Verdict) -> Verdict:
        """Whether the job has only paused, and whether it wants a requeue."""
        if self._preemption:
            await self._preemption
        if not self._spec.recovery and self._job.over_limit(verdict.has_saved):
            with contextlib.suppress(OSError):  # which a timeout is too; --recover has read it
                reading = in_thread(history_folder.read, Path(self._job.history_folder))
                self._limit.spare(allocations_that_saved(await within(LAST_MOMENT, reading)))
        return self._limit.after_job(verdict, self._stops.first.done(), time.monotonic())

    async def requeue(self, verdict: Verdict) -> Verdict:
        """If what it returns still wants a requeue, SLURM's SIGTERM follows."""
        job, announcer, why = self._job, self._announcer, self._limit.why_requeued(verdict)
        bad = announcer.bad_nodes
        requeueing = Requeueing(self._spec, bad, self._check_job, self._stops.late, self._say)
        try:
            await requeueing.prepare()
            if not verdict.is_pause:
                self._say(verdict.notice())
            is_free = verdict.has_saved and not job.counts_every_requeue
            notice = f"requeueing job {job.id}"
            notice += "" if is_free else f" ({job.requeues + 1} of {job.max_requeues})"
            self._say(notice + (f", without {some_of(bad)}" if bad else ""))
            announcer.note_requeue(why, verdict)
            await requeueing.unless_stopped(announcer.catch_up())
            await requeueing.carry_out()
        except NotRequeued as obstacle:
            return verdict.not_requeued(str(obstacle))
        self._stops.note_requeue()
        announcer.record(Requeued(why))
        return verdict

    async def _check_job(self) -> None:
        try:
            job = await in_thread(commands.job, self._job.id)
            if job.requeues != self._job.requeues:
                self._others_requeue = REQUEUED_BY_OTHERS
            if job.state is not QueueState.RUNNING or job.requeues != self._job.requeues:
                raise NotRequeued("the job has been cancelled, or requeued by another")
            if not job.may_requeue:
                raise NotRequeued("SLURM does not allow it; submit the job with sbatch --requeue")
            # With send_user_signal, no SIGTERM has told us of it.
            if job.preemption_grace and not drops_preempted_jobs(await in_thread(commands.release)):
                await self._note_preemption(job)
                raise NotRequeued(LEFT_TO_SLURM)
        except NoAnswer:
            raise
        except SlurmError as error:  # a cancel or another's requeue would have brought a SIGTERM
            self._complain("whether the job still runs", error)

    async def _ask_for_end(self) -> None:
        self._asked_at = time.monotonic()
        if not commands.can_ask():
            return
        try:
            end = (await in_thread(commands.job, self._job.id)).time_limit_end
            self._end = time.monotonic() + end - time.time()
        except SlurmError as error:
            if self._job.warn_before:
                self._complain("when the allocation ends", error)

    def _complain(self, question: str, error: SlurmError) -> None:
        if question not in self._complaints:
            self._complaints.add(question)
            self._say(warning(f"cannot learn {question}: {error}"))
