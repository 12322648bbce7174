"""Decides when to warn the ranks of the allocation's end, when to stop them, and on a requeue.

SLURM's own `--signal` was rejected: it may come a minute early or late.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from safelaunch_agent.model.events import LimitNear
from safelaunch_agent.model.incidents import PAUSE, Verdict
from safelaunch_agent.model.job_spec import SlurmJob
from safelaunch_agent.model.messages import LimitWarning
from safelaunch_agent.model.notices import Say, warning
from safelaunch_agent.model.slurm_states import JOB_POLL
from safelaunch_agent.model.timeouts import LAST_MOMENT, TIME_TO_ANSWER, TIME_TO_SHOW, Timeouts
from safelaunch_agent.model.wording import signal_name
from safelaunch_agent.recovery.policy import Policy

HONOURS_PREEMPTION_FROM = (24, 5)
CLOCKS_DIFFER = 3.0
TIME_TO_START = 20.0  # for a job that is to be warned as it starts
OUTSIDE_WARNING_LASTS = 900.0  # a script that goes on for longer has not ended because of it
TOLD_TO_STOP = "the job was told to stop"
PREEMPTED = "SLURM has preempted it"
REQUEUED_BY_OTHERS = "the script, a user or SLURM has asked for it"
LEFT_TO_SLURM = "SLURM preempts the job, and requeues it itself if the site's PreemptMode says so"


@dataclass(frozen=True)
class AfterLook:
    next_look: float  # in seconds; the limit may be changed at any time
    notice: Say | None = None
    news: LimitNear | None = None  # for the head


class Deadline:
    """The head's part: from the warning on, how long a job that can be requeued may still run."""

    def __init__(self, policy: Policy, timeouts: Timeouts) -> None:
        self._policy = policy
        self._timeouts = timeouts
        self._warnings = 0
        self._warned_at, self._end = 0.0, math.inf

    @property
    def warning(self) -> LimitWarning | None:
        is_near = self._end < math.inf
        return LimitWarning(self._warnings, self._policy.warn_signal) if is_near else None

    def hear(self, news: LimitNear, now: float) -> None:
        if not self.warning:
            self._warnings, self._warned_at = self._warnings + 1, now
        self._end = now + news.seconds_left

    def is_due(self, is_heeded: bool, now: float) -> bool:
        """A script that heeds the warning is left to itself, for all but the time of a requeue.

        Any other is stopped in time for a save that may be under way.
        """
        margin = self._for_requeue if is_heeded else self._timeouts.last_straggler
        is_known = now >= self._warned_at + TIME_TO_SHOW
        return self._policy.may_requeue and is_known and now >= self._end - margin

    def is_last_moment(self, now: float) -> bool:
        """Ranks that are being stopped are then killed: at the limit the job would end for good."""
        has_had_time = now >= self._warned_at + TIME_TO_SHOW + LAST_MOMENT
        return (
            self._policy.may_requeue and has_had_time and now >= self._end - self._for_requeue / 2
        )

    @property
    def _for_requeue(self) -> float:
        return min(2 * TIME_TO_ANSWER, self._policy.warn_before / 4)


class TimeLimit:
    def __init__(self, job: SlurmJob) -> None:
        self.job = job
        self._looked = self._warned = self._was_ever_warned = self._is_dropped = False
        self._signals: Mapping[int, int] = {}
        self._signalled_at = -math.inf

    def look(self, seconds_left: float) -> AfterLook:
        lead, is_first, self._looked = self.job.warn_before, not self._looked, True
        if is_first and seconds_left <= lead:
            notice = warning(f"the job starts with less time left than --warn-before {lead:g}")
            return AfterLook(min(seconds_left / 2, TIME_TO_START), notice)
        until_warning = seconds_left - lead
        if until_warning <= 1 and not self._warned:
            self._warned = self._was_ever_warned = True
            name = signal_name(self.job.warn_signal)
            text = f"the allocation ends in {max(seconds_left, 0):.0f} s; sending {name}"
            return AfterLook(
                JOB_POLL, Say(f"{text} to ranks that handle it"), LimitNear(seconds_left)
            )
        if self._warned and until_warning <= CLOCKS_DIFFER:
            return AfterLook(JOB_POLL, news=LimitNear(seconds_left))
        has_grown, self._warned = self._warned, False
        return AfterLook(
            min(JOB_POLL, until_warning), news=LimitNear(math.inf) if has_grown else None
        )

    def note_signals(self, counts: Mapping[int, int], now: float) -> None:
        """How many of each the ranks have been passed, whoever sent them."""
        if counts != self._signals:
            self._signals, self._signalled_at = counts, now

    def spare(self, allocations_that_saved: int) -> None:
        self.job = self.job.sparing(allocations_that_saved)

    def note_preemption(self, release: tuple[int, int]) -> None:
        self._is_dropped = drops_preempted_jobs(release)

    def after_job(self, verdict: Verdict, stopped: bool, now: float) -> Verdict:
        """A requeue is wanted if the job has paused, needs other nodes, or was preempted."""
        job = self.job
        if job.max_requeues is None:
            return verdict
        recent = self._was_ever_warned or now - self._signalled_at < OUTSIDE_WARNING_LASTS
        if verdict.after_warning and recent:
            verdict = replace(verdict, root_cause=PAUSE, wants_requeue=True)
        if self._is_dropped and verdict.root_cause:
            verdict, stopped = replace(verdict, wants_requeue=True), False
        if verdict.wants_requeue and stopped:
            return verdict.not_requeued(TOLD_TO_STOP)
        if verdict.wants_requeue and (why := job.over_limit(verdict.has_saved)):
            return verdict.not_requeued(why)
        return verdict

    def why_requeued(self, verdict: Verdict) -> str:
        if self._is_dropped:
            return PREEMPTED
        return "the time limit was near" if verdict.is_pause else str(verdict.root_cause)


def drops_preempted_jobs(release: tuple[int, int]) -> bool:
    """An older SLURM takes a job that ends within its grace for finished.

    A newer one requeues it, and must be left to: after a requeue of ours the job stays marked as
    preempted, and 24.11 then runs it once more when it has finished.
    """
    return release < HONOURS_PREEMPTION_FROM
