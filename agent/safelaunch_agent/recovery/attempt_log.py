"""Keeps the job's history of attempts: how each has failed, and whether the job has got on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.instructions import AddToHistory, LookForCheckpoints
from safelaunch_agent.model.job_history import AttemptBegan, AttemptEnded, Failure, since_last_end
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.recovery import blame, evidence
from safelaunch_agent.recovery.next_step import NextStep
from safelaunch_agent.recovery.policy import Policy
from safelaunch_agent.recovery.progress import Progress

MAY_HAVE_SAVED = 10.0  # seconds of training
NO_PROGRESS_SEEN = (
    "no checkpoint was seen to change; if the job does make progress, give --checkpoint-dir or call "
    "safelaunch.heartbeat(step)"
)


@dataclass
class _Latest:
    began: float
    is_trial: bool = False
    saved: bool = False
    failed_at: float | None = None  # when the first rank did, if the others were given time
    noticed: float | None = None  # when the head began to stop it
    trained: float = 0.0
    summary: AttemptEnded = field(default_factory=AttemptEnded)


class AttemptLog:
    """Without `--recover` it looks for nothing, and writes nothing down."""

    def __init__(
        self, policy: Policy, emit: Callable[[AddToHistory | LookForCheckpoints], None], now: float
    ) -> None:
        self._is_kept = policy.recovers
        self._emit = emit
        past = [each for each in since_last_end(policy.past) if isinstance(each, AttemptEnded)]
        self._failures = [each.failure for each in past if each.failure]
        self._progress = Progress(past)
        self.number = sum(isinstance(each, AttemptBegan) for each in policy.past) - 1
        self._latest = _Latest(now)
        self._last_judged = now
        self._looks = 0  # for checkpoints, not yet answered
        self._newest_checkpoint = 0
        self._look_for_checkpoints()

    @property
    def awaits_evidence(self) -> bool:
        return self._looks > 0

    @property
    def is_trial(self) -> bool:
        """Whether a node is found bad if it fails this attempt too."""
        return self._latest.is_trial

    def begin(self, places: Iterable[tuple[str, int]], checking: bool, now: float) -> None:
        self.number += 1
        if self._is_kept:
            self._latest = _Latest(now, blame.is_on_trial(self._failures, dict(places)))
            self._emit(AddToHistory(AttemptBegan(checking)))

    def hear_checkpoints(self, newest: int) -> None:
        self._looks -= 1
        self._latest.saved |= newest > self._newest_checkpoint
        self._newest_checkpoint = max(self._newest_checkpoint, newest)

    def time_since_first_failure(self, now: float) -> float:
        if self._latest.failed_at is None:
            self._latest.failed_at = now
        return now - self._latest.failed_at

    def note_failure(self, now: float) -> None:
        """It looks now, since what a script saves while it is being stopped is no progress."""
        self._latest.noticed = now
        self._look_for_checkpoints()

    def sum_up(
        self,
        cause: Incident | None,
        nodes: Sequence[NodeSnapshot],
        records: Sequence[evidence.NodeRecord],
        checking: bool,
        now: float,
    ) -> list[Failure]:
        """The job's failures, with this attempt's. That is kept only if `end` finds it judged."""
        latest = self._latest
        times = evidence.timing_of(nodes, latest.began, latest.noticed, now)
        latest.trained = now - latest.began - times.start_up - times.detection - times.stopping
        latest.summary = replace(times, saved=latest.saved)
        self._progress.note(times.step, latest.saved, latest.trained, not (cause or checking))
        if cause is None:
            return self._failures
        progressed, elapsed = self._progress.since_last_failure, now - self._last_judged
        return [*self._failures, evidence.failure_of(cause, records, checking, progressed, elapsed)]

    def end(self, step: NextStep, cause: Incident | None, cure: str, now: float) -> None:
        if not self._is_kept:
            return
        if step.failure:
            self._failures.append(step.failure)
            self._last_judged = now
            self._progress.start_over()
        entry = replace(
            self._latest.summary,
            cause=str((step.cause if step.finding else cause) or ""),
            cure=cure,
            failure=step.failure,
            progressed=self._progress.since_last_failure,
        )
        self._emit(AddToHistory(entry))
        if step.cure.goes_on:
            self._look_for_checkpoints()  # as the next attempt finds them

    def doubts_about(self, step: NextStep) -> list[str]:
        """A stop for want of progress is wrong if the job saves where we cannot see it."""
        is_unsure = step.finding and step.finding.lacks_progress and self._progress.is_blind
        return [NO_PROGRESS_SEEN] if is_unsure and self._latest.trained > MAY_HAVE_SAVED else []

    def _look_for_checkpoints(self) -> None:
        if self._is_kept:
            self._looks += 1
            self._emit(LookForCheckpoints())
