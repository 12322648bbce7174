"""Keeps the job's history of attempts: how each has failed, and whether it has made progress."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from safelaunch_agent.model.checkpoints import CheckpointsSeen, Torn
from safelaunch_agent.model.incidents import PLANNED, Incident
from safelaunch_agent.model.instructions import AddToHistory, LookForCheckpoints
from safelaunch_agent.model.job_history import AttemptBegan, AttemptEnded, Failure, since_last_end
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.timeouts import TIME_TO_SHOW
from safelaunch_agent.model.wording import printable
from safelaunch_agent.recovery import blame, evidence
from safelaunch_agent.recovery.next_step import Lack, NextStep
from safelaunch_agent.recovery.policy import Policy
from safelaunch_agent.recovery.progress import Progress

MAY_HAVE_SAVED = 10.0  # seconds of training
NO_PROGRESS_SEEN = (
    "no checkpoint was seen to change; if the job does make progress, give --checkpoint-dir, "
    "or call safelaunch.heartbeat(step)"
)


@dataclass
class _Latest:
    began: float
    is_trial: bool = False
    looks: list[CheckpointsSeen] = field(default_factory=list)
    failed_at: float | None = None  # when the first rank did, if the others were given time
    noticed: float | None = None  # when the head began to stop it
    trained: float = 0.0
    summary: AttemptEnded = field(default_factory=AttemptEnded)


class AttemptLog:
    def __init__(
        self, policy: Policy, emit: Callable[[AddToHistory | LookForCheckpoints], None], now: float
    ) -> None:
        self._policy = policy
        self._emit = emit
        past = [each for each in since_last_end(policy.past) if isinstance(each, AttemptEnded)]
        self._failures = [each.failure for each in past if each.failure]
        self.progress = Progress(past, policy.checkpoint_dir is not None)
        self.number = sum(isinstance(each, AttemptBegan) for each in policy.past) - 1
        self._latest = _Latest(now)
        self._last_judged = now
        self._looks = 0  # for checkpoints, not yet answered
        self._newest_before = 0  # of the checkpoints, as the attempt found them

    @property
    def awaits_evidence(self) -> bool:
        return self._looks > 0

    @property
    def is_trial(self) -> bool:
        """Whether a node is found bad if it fails this attempt too."""
        return self._latest.is_trial

    def begin(self, places: Iterable[tuple[str, int]], checking: bool, now: float) -> None:
        self.number += 1
        self._newest_before = max([self._newest_before, *(e.newest for e in self._latest.looks)])
        self._latest = _Latest(now, blame.is_on_trial(self._failures, dict(places)))
        self._record(AttemptBegan(checking))

    def time_since_first_failure(self, now: float) -> float:
        if self._latest.failed_at is None:
            self._latest.failed_at = now
        return now - self._latest.failed_at

    def note_stop(self, is_planned: bool, now: float) -> None:
        """It looks now, since what a script saves on its way out of a failure is no progress."""
        self._latest.noticed = now
        if self._policy.recovers and not is_planned:
            self.look_for_checkpoints()

    # Checkpoints

    def look_for_checkpoints(self) -> None:
        self._looks += 1
        self._emit(LookForCheckpoints())

    def hear_checkpoints(self, seen: CheckpointsSeen) -> None:
        self._looks -= 1
        self._latest.looks.append(seen)

    @property
    def _torn(self) -> Sequence[Torn]:
        return self._latest.looks[-1].torn if self._latest.looks else ()

    @property
    def torn_before(self) -> list[Torn]:
        return [each for each in self._torn if each.written <= self._newest_before]

    def left_torn(self, nodes: Sequence[NodeSnapshot], now: float) -> list[Torn]:
        """By this attempt. One that only has fewer files is whole if the ranks went on training."""
        own = [each for each in self._torn if each.written > self._newest_before]
        if all(each.is_certain for each in own):
            return own
        times = evidence.timing_of(nodes, self._latest.began, self._latest.noticed, now)
        since_progress = times.detection + times.stopping + TIME_TO_SHOW
        return [each for each in own if each.is_certain or each.age <= since_progress]

    @property
    def may_have_progressed(self) -> bool:
        """In this allocation. A disk that was too slow must not end a job that runs for weeks."""
        return self.progress.in_this_allocation or any(e.is_partial for e in self._latest.looks)

    def _has_saved(self, cause: Incident | None, nodes: Sequence[NodeSnapshot], now: float) -> bool:
        """It began a save before it failed, and one has been finished."""
        looks = [each for each in self._latest.looks if each.newest or not each.is_partial]
        if min((each.newest for each in looks), default=0) <= self._newest_before:
            return False
        ends = [end for node in nodes for end in node.status.ends]
        if cause is None:  # a script that is warned before its first step saves what it has loaded
            return not any(end.made_no_step for end in ends)
        is_undisturbed = cause.cause in PLANNED and all(end.cut_save is None for end in ends)
        is_any_whole = looks[-1].newest_whole > self._newest_before
        return is_undisturbed or is_any_whole or not self.left_torn(nodes, now)

    # After an attempt

    def sum_up(
        self, cause: Incident | None, nodes: Sequence[NodeSnapshot], checking: bool, now: float
    ) -> None:
        latest = self._latest
        saved = self._has_saved(cause, nodes, now)
        times = evidence.timing_of(nodes, latest.began, latest.noticed, now)
        latest.trained = now - latest.began - times.start_up - times.detection - times.stopping
        self.progress.note(times.step, saved, latest.trained, not (cause or checking))
        lost = 0.0
        if cause and latest.looks and self.progress.sees_checkpoints:
            age = latest.looks[-1].age
            since_save = latest.trained if age is None else age - times.detection - times.stopping
            lost = max(min(since_save, latest.trained), 0.0)
        latest.summary = replace(times, saved=saved, lost=lost)

    def failures_with(
        self,
        cause: Incident | None,
        records: Sequence[evidence.NodeRecord],
        checking: bool,
        now: float,
    ) -> list[Failure]:
        """The job's failures, with this attempt's. That is kept only if `end` finds it judged."""
        if cause is None:
            return self._failures
        progressed, elapsed = self.progress.since_last_failure, now - self._last_judged
        return [*self._failures, evidence.failure_of(cause, records, checking, progressed, elapsed)]

    def end(
        self, step: NextStep, cause: Incident | None, cure: str, torn: list[str], now: float
    ) -> None:
        if step.failure:
            self._failures.append(step.failure)
            self._last_judged = now
            self.progress.start_over()
        entry = replace(
            self._latest.summary,
            cause=str((step.cause if step.finding else cause) or ""),
            cure=cure,
            failure=step.failure,
            progressed=self.progress.since_last_failure,
            torn=torn,
        )
        self._record(entry)

    def doubts_about(self, step: NextStep) -> list[str]:
        """A stop for lack of progress is wrong if the job saves where we cannot see it."""
        lacks_progress = step.lack is Lack.PROGRESS or (
            step.finding and step.finding.lacks_progress
        )
        if lacks_progress and (folder := self._policy.checkpoint_dir):
            is_unused = set(self._latest.looks) == {CheckpointsSeen()}  # searched, and to the end
            return [printable(f"--checkpoint-dir {folder} holds no checkpoint")] * is_unused
        is_unsure = lacks_progress and self.progress.is_blind
        return [NO_PROGRESS_SEEN] if is_unsure and self._latest.trained > MAY_HAVE_SAVED else []

    def _record(self, entry: AttemptBegan | AttemptEnded) -> None:
        if self._policy.keeps_history:
            self._emit(AddToHistory(entry))
