"""Decides when to warn the ranks of the allocation's end, and whether to requeue the job.

SLURM's own `--signal` was rejected: it may come a minute early or late.
"""

import math
import signal
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from safelaunch_agent.model.events import Signalled, Source
from safelaunch_agent.model.incidents import PAUSE, Verdict
from safelaunch_agent.model.job_spec import SlurmJob
from safelaunch_agent.model.notices import Say, warning
from safelaunch_agent.model.slurm_states import JOB_POLL

HONOURS_PREEMPTION_FROM = (24, 5)
CLOCKS_DIFFER = 3.0
TIME_TO_START = 20.0  # before a script has its handler, the warning would kill it
OUTSIDE_WARNING_LASTS = 900.0  # a script that goes on for longer has not ended because of it
TOLD_TO_STOP = "the job was told to stop"
LEFT_TO_SLURM = "SLURM preempts the job, and requeues it itself if the site's PreemptMode says so"


@dataclass(frozen=True)
class AfterLook:
    next_look: float  # in seconds; the limit may be changed at any time
    notice: Say | None = None
    warning: Signalled | None = None  # for the ranks


class TimeLimit:
    def __init__(self, job: SlurmJob) -> None:
        self._job = job
        self._looked = self._warned = self._is_dropped = False
        self._signals: Mapping[int, int] = {}
        self._signalled_at = -math.inf

    def look(self, seconds_left: float) -> AfterLook:
        lead, is_first, self._looked = self._job.warn_before, not self._looked, True
        if is_first and seconds_left <= lead:
            notice = warning(f"the job starts with less time left than --warn-before {lead:g}")
            return AfterLook(min(seconds_left / 2, TIME_TO_START), notice)
        until_warning = seconds_left - lead
        if until_warning <= 1 and not self._warned:
            self._warned = True
            notice = Say(f"the allocation ends in {max(seconds_left, 0):.0f} s; sending SIGUSR1")
            return AfterLook(JOB_POLL, notice, Signalled(signal.SIGUSR1, Source.TIME_LIMIT))
        self._warned &= until_warning <= CLOCKS_DIFFER  # else the limit has grown: warn anew
        return AfterLook(JOB_POLL if self._warned else min(JOB_POLL, until_warning))

    def note_signals(self, counts: Mapping[int, int], now: float) -> None:
        """How many of each the ranks have been passed, whoever sent them."""
        if counts != self._signals:
            self._signals, self._signalled_at = counts, now

    def note_preemption(self, release: tuple[int, int]) -> None:
        self._is_dropped = drops_preempted_jobs(release)

    def after_job(self, verdict: Verdict, stopped: bool, now: float) -> Verdict:
        """A requeue is wanted if the job has paused, needs other nodes, or was preempted."""
        job = self._job
        if job.max_requeues is None:
            return verdict
        recent = self._warned or now - self._signalled_at < OUTSIDE_WARNING_LASTS
        if verdict.after_warning and recent:
            verdict = replace(verdict, root_cause=PAUSE, wants_requeue=True)
        if self._is_dropped and verdict.root_cause:
            verdict, stopped = replace(verdict, wants_requeue=True), False
        if verdict.wants_requeue and stopped:
            return verdict.not_requeued(TOLD_TO_STOP)
        if verdict.wants_requeue and job.requeues >= job.max_requeues:
            return verdict.not_requeued(f"--max-requeues is {job.max_requeues}")
        return verdict

    def why_requeued(self, verdict: Verdict) -> str:
        if self._is_dropped:
            return "SLURM has preempted it"
        return "the time limit was near" if verdict.root_cause == PAUSE else str(verdict.root_cause)


def drops_preempted_jobs(release: tuple[int, int]) -> bool:
    """An older SLURM takes a job that ends within its grace for finished.

    A newer one requeues it, and must be left to: after a requeue of ours the job stays marked as
    preempted, and 24.11 then runs it once more when it has finished.
    """
    return release < HONOURS_PREEMPTION_FROM
