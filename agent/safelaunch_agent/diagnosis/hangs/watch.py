"""Watches one attempt for hangs: when to look, when to warn, and when to end it."""

from collections.abc import Sequence

from safelaunch_agent.diagnosis.hangs import limits
from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.diagnosis.hangs.stall_wording import warning_of
from safelaunch_agent.diagnosis.hangs.stalls import Stall, find_stalls
from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.messages import StackRequest
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.notices import Say, warning
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.model.rank_snapshot import Activity
from safelaunch_agent.model.timeouts import TIME_TO_SHOW
from safelaunch_agent.model.wording import SPARED

LONGEST_GAP = 3600.0


class HangWatch:
    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self._timeouts = pace.timeouts
        self.stalls: list[Stall] = []
        self._next_review = float("-inf")
        self.probing = False  # some rank has waited for long, so all are to say where they stand
        self.stack_request: StackRequest | None = None
        self._stack_requests = 0
        self._asked_at = 0.0
        self._breach: tuple[Incident, Sequence[NodeSnapshot], float] | None = None
        self._spared = False  # `--on-hang warn` has made a warning of the present breach
        self._excused = float("-inf")
        self._warned_of: float | None = None  # when the wait that we warned of began
        self.standing_warning = ""  # its first line, until it is taken back
        self._last_stalled = 0.0
        self._due_since: float | None = None
        self._next_warning = self._gap = 0.0

    @property
    def is_busy(self) -> bool:
        """Whether it needs a review even though every rank makes progress."""
        return self.probing or self.stack_request is not None or self._warned_of is not None

    def is_due(self, now: float) -> bool:
        return self.stack_request is not None or now - self.pace.evidence_lag >= self._next_review

    def review(
        self, nodes: Sequence[NodeSnapshot], now: float, pace: Pace | None = None
    ) -> Say | Incident | None:
        """An incident ends the attempt. `pace` is for a job that has grown."""
        timeouts, self.pace = self._timeouts, pace or self.pace
        now -= self.pace.evidence_lag  # whatever had changed by then has been told
        self._next_review = now + self.pace.between_hang_reviews
        if self.stack_request and not self._is_answered(self.stack_request, nodes, now):
            return None
        if self._breach:
            incident = self._judge_again(*self._breach, answers=nodes)
            return self._spare(incident, now) if timeouts.only_warns else incident
        job = JobSnapshot(nodes, now, self.pace.stale_after)
        self._excuse_suspension(job)
        stalls = self.stalls = find_stalls(job)
        # A rank that falls silent may still wait: NCCL's watchdog takes the GIL before it aborts.
        self.probing = any(
            each.waits or (self.probing and not each.answers)
            for node in nodes
            for each in node.status.still_ranks
        )
        breach = limits.find_breach(job, stalls, timeouts, self._excused)
        if breach and self._spared:
            self._last_stalled = now
        elif breach:
            self._breach = breach, nodes, now
            self._ask(now, fatal=not timeouts.only_warns)
            takes_long = self.pace.is_large and not timeouts.only_warns
            return Say(f"ending the job, once the stacks are in: {breach}") if takes_long else None
        return self._warn(job, stalls)

    def _ask(self, now: float, fatal: bool) -> None:
        self._stack_requests += 1
        self.stack_request, self._asked_at = StackRequest(self._stack_requests, fatal), now

    def _is_answered(
        self, stack_request: StackRequest, nodes: Sequence[NodeSnapshot], now: float
    ) -> bool:
        audible = (node for node in nodes if node.heard >= self._asked_at - self.pace.stale_after)
        answered = all(node.status.stacks_taken == stack_request.number for node in audible)
        return answered or now - self._asked_at >= self.pace.time_for_stacks

    def _judge_again(
        self,
        breach: Incident,
        nodes: Sequence[NodeSnapshot],
        then: float,
        answers: Sequence[NodeSnapshot],
    ) -> Incident:
        """Judged as things stood before the stacks were taken, which continues a stopped rank."""
        job = JobSnapshot(nodes, then, self.pace.stale_after, later=answers)
        found = limits.find_breach(job, find_stalls(job), self._timeouts, self._excused)
        return found or breach

    def _spare(self, incident: Incident, now: float) -> Say:
        self._breach, self.stack_request, self._spared, self._last_stalled = None, None, True, now
        self._warned_of = self._asked_at if self._warned_of is None else self._warned_of
        self._gap = max(self._gap, self._timeouts.hang_warning)
        self._next_warning = now + min(self._gap, LONGEST_GAP)
        return warning(incident.adding(SPARED).in_full())

    def _excuse_suspension(self, job: JobSnapshot) -> None:
        activities = {each.activity for each in job.ranks.values()}
        all_listed = len(job.ranks) == job.world_size
        if all_listed and activities - {Activity.ENDED} == {Activity.FROZEN}:
            self._excused = job.now

    def _warn(self, job: JobSnapshot, stalls: list[Stall]) -> Say | None:
        now, timeouts = job.now, self._timeouts
        stacks_taken, self.stack_request = self.stack_request is not None, None
        idlers, idle_since = limits.find_idlers(job, stalls)
        began = [max(limits.stalled_since(stall, job), self._excused) for stall in stalls]
        if (limit := min(began, default=now) + timeouts.hang) > now:
            self._next_review = min(self._next_review, limit)
        notable = [
            stall
            for stall, stalled_since in zip(stalls, began, strict=True)
            if stall.escapers
            or now - max(stall.since, self._excused) >= timeouts.hang_warning
            or now - stalled_since >= timeouts.hang / 2
        ]
        idle_limit = min(timeouts.hang / 2, timeouts.hang_warning)
        idle = bool(idlers) and now - max(idle_since, self._excused) >= idle_limit
        if not notable and not idle:
            self._due_since = None
            return self._note_recovery(now)
        self._last_stalled, since = now, notable[0].since if notable else idle_since
        if self._due_since is None and now >= self._next_warning:
            self._due_since = now
        if self._due_since is None:
            return None
        unmeasured = notable and job.rank(notable[0].suspects[0]).activity is Activity.UNKNOWN
        if unmeasured and not stacks_taken and now - self._due_since < TIME_TO_SHOW:
            return None
        if not stacks_taken:
            self._ask(now, fatal=False)
            return None
        self._due_since = None
        first_gap = timeouts.hang_warning if notable and notable[0].escapers else 1.0
        self._gap = min(2 * self._gap or max(now - since, first_gap), LONGEST_GAP)
        if self._warned_of is None:
            self._warned_of = since
            if now + self._gap >= since + timeouts.hang - TIME_TO_SHOW:  # the verdict will do
                self._gap = max(self._gap, min(timeouts.hang, LONGEST_GAP))
        self._next_warning = now + self._gap
        if notable:
            text = warning_of(notable[0], job)
            self.standing_warning = text.partition("\n")[0]
            return warning(text)
        self.standing_warning = ""  # it would only repeat where the ranks stand
        found = limits.describe_idlers(idlers, job, "")
        return warning("\n  ".join([f"for {now - since:.0f} s, {found}", *found.details]))

    def _note_recovery(self, now: float) -> Say | None:
        """Not at once: evidence may be missing for a moment while a rank holds the GIL."""
        if self._warned_of is None or now - self._last_stalled < TIME_TO_SHOW:
            return None
        return self.conclude()

    def conclude(self) -> Say | None:
        """The job has got on, so a warning that still stands is taken back."""
        if self._warned_of is None:
            return None
        waited, self._warned_of = self._last_stalled - self._warned_of, None
        self._next_warning = self._gap = 0.0
        self._spared, self.standing_warning = False, ""
        return Say(f"the job has recovered, after a wait of {waited:.0f} s")
