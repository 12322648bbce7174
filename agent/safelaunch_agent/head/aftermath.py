"""Tells `recovery` how an attempt has ended, and carries out the step that it names."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from safelaunch_agent.diagnosis.failures import gpu_health, post_mortem, torn_checkpoints
from safelaunch_agent.diagnosis.set_up import verdicts
from safelaunch_agent.head.exclusions import Exclusions
from safelaunch_agent.head.fencing import Fencing
from safelaunch_agent.head.job_attempt import JobAttempt
from safelaunch_agent.head.job_state import JobState
from safelaunch_agent.head.member import Member
from safelaunch_agent.head.membership import Membership
from safelaunch_agent.head.set_up_review import SetUpReview
from safelaunch_agent.model.checkpoints import Torn
from safelaunch_agent.model.incidents import (
    EXIT_BAD_NODE,
    PLANNED,
    Cause,
    Incident,
    Verdict,
)
from safelaunch_agent.model.instructions import PrepareRestart
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.notices import Say, warning
from safelaunch_agent.model.phases import Stage
from safelaunch_agent.model.report import JobEvent, root_cause_of
from safelaunch_agent.model.stacks import describe_stacks
from safelaunch_agent.model.timeouts import TIME_TO_ANSWER
from safelaunch_agent.recovery import cure_wording, next_step
from safelaunch_agent.recovery.attempt_log import AttemptLog
from safelaunch_agent.recovery.cure_wording import Moves
from safelaunch_agent.recovery.cures import Cure
from safelaunch_agent.recovery.evidence import NodeRecord
from safelaunch_agent.recovery.next_step import EndedAttempt, Lack, NextStep, TrackRecord
from safelaunch_agent.recovery.pause import Pause

STACKS_SHOWN = 6


class Aftermath:
    def __init__(
        self,
        state: JobState,
        membership: Membership,
        exclusions: Exclusions,
        fencing: Fencing,
        set_up: SetUpReview,
    ) -> None:
        self._state = state
        self._roster = state.roster
        self._membership = membership
        self._exclusions = exclusions
        self._fencing = fencing
        self._set_up = set_up
        self.log = AttemptLog(state.terms.policy, state.order, state.now)
        self._pause = Pause(state.terms.policy.may_requeue)
        self.is_preparing = False  # for the next attempt
        self._last_set_aside = ""

    # Before an attempt

    @property
    def is_paused(self) -> bool:
        return self._pause.is_on(self._state.now) and not self._state.conclusion

    @property
    def put_off(self) -> Incident | None:
        """The last failure, if its retry is left to the next allocation."""
        state = self._state
        may_wait = self.is_preparing and not state.deadline.is_due(False, state.now)
        is_near = state.deadline.warning is not None and not may_wait
        return self._pause.left_to_next_allocation(is_near, state.now)

    def hear_prepared(self) -> None:
        self.is_preparing = False

    def hear_signals(self) -> None:
        if self._pause.is_ended_by(self._state.signals.for_ranks, self._state.now):
            self.end_pause("since a signal has come")

    def end_pause(self, why: str) -> None:
        self._pause.end()
        self._state.say(f"the next attempt starts now, {why}")

    def after_gathering(self, cause: Incident) -> NextStep:
        """Too few nodes have come or stayed, or too little time is left."""
        state, policy, lack = self._state, self._state.terms.policy, None
        if cause is self.put_off:
            lack = Lack.TIME
            self._exclusions.record()
        elif next_step.seeks_cure(policy, state.incidents.all, has_run=state.attempt_number > 0):
            cause, lack = self._exclusions.explain_shortage(cause)
        step = next_step.without_attempt(policy, cause, lack)
        return _explained(step, cure_wording.describe_end(step, policy))

    def begin_attempt(self) -> None:
        self._pause.end()
        places = ((each.node.name, each.place or 0) for each in self._roster.placed)
        self.log.begin(places, self._state.checking, self._state.now)

    # When it fails

    def lets_others_fail(self) -> bool:
        """A rank or a node that is about to be blamed may only be the first to fail."""
        state = self._state
        if state.signals.stop or state.restart_is_planned:
            return False
        return self._awaits_other_errors() or self._awaits_other_nodes()

    def _awaits_other_errors(self) -> bool:
        state, cause = self._state, self._state.incidents.root_cause
        if not (cause and cause.needs_other_errors):
            return False
        running = (len(each.incidents) < each.node.ranks for each in self._roster.statuses)
        return self.log.time_since_first_failure(state.now) < TIME_TO_ANSWER and any(running)

    def _awaits_other_nodes(self) -> bool:
        state = self._state
        accuses_itself = any(each.exit_code == EXIT_BAD_NODE for each in state.incidents.all)
        is_at_stake = self.log.is_trial or (accuses_itself and state.terms.policy.recovers)
        if not is_at_stake:
            return False
        waited = self.log.time_since_first_failure(state.now)
        running = (
            not each.incidents and each.stage < Stage.REAPED for each in self._roster.statuses
        )
        return waited < min(state.terms.timeouts.heartbeat / 2, 30.0) and any(running)

    # After it

    def after_attempt(self, attempt: JobAttempt) -> NextStep:
        state, policy = self._state, self._state.terms.policy
        nodes = attempt.snapshots()
        torn = torn_checkpoints.describe_losses(self.log.left_torn(nodes, state.now), nodes)
        cause, failed_on = self._settle_root_cause(attempt, nodes, torn)
        if policy.keeps_history:
            self.log.sum_up(cause, nodes, attempt.checking, state.now)
        for member in self._roster.placed if attempt.checking and not cause else ():
            member.pass_check()
        culprit = self._find_dispensable(cause) if attempt.checking and cause else None
        records = [_record_of(each, cause) for each in attempt.nodes] if policy.recovers else []
        ended = EndedAttempt(
            cause,
            state.incidents.all,
            attempt.checking,
            state.restarts,
            stop_requested=state.signals.stop is not None,
            all_checked=self._roster.all_checked(),
            can_replace_nodes=state.can_replace_nodes,
            short_for_good=state.is_short_for_good,
            can_lose_culprit=culprit is not None,
            veto=self._fencing.veto,
            cut=attempt.cut,
            is_limit_near=state.deadline.warning is not None,
            has_progressed=self.log.may_have_progressed,
            failed_on=failed_on,
            may_set_aside=failed_on is not None and failed_on.path != self._last_set_aside,
            record=self._sum_up(attempt, cause, records) if policy.recovers else None,
        )
        step = next_step.decide(policy, ended)
        if step.set_aside and step.cause:  # we follow the advice ourselves
            step = replace(step, cause=structs.replace(step.cause, advice=""))

        if culprit and step.cure is Cure.DROP_NODE:
            self._membership.expel(culprit, Verdict(cause))
        self._exclusions.follow(step, records, attempt.nodes)
        notice = cure_wording.describe(
            step, policy, state.restarts, self._move(step, attempt.nodes)
        )
        self._tell(step, cause, notice)
        self.log.end(step, cause, notice.text if cause else "", torn if cause else [], state.now)
        if step.cure.goes_on:
            self._prepare_restart(step, notice, attempt.checking)
            return step
        if step.cure is Cure.REQUEUE and step.cause and step.cause.cause is Cause.PAUSED:
            for line in torn:  # a pause has no verdict that would show them
                state.say(warning(line))
            return _explained(step, *self.log.doubts_about(step))
        return _explained(step, notice.text, *self.log.doubts_about(step))

    def _settle_root_cause(
        self, attempt: JobAttempt, nodes: Sequence[NodeSnapshot], torn: Sequence[str]
    ) -> tuple[Incident | None, Torn | None]:
        """As it is to be reported, now that every rank has ended; and what it has failed on."""
        state, failed_on = self._state, None
        if cause := state.incidents.root_cause:
            known, has_restarts = state.incidents.all, state.terms.policy.max_restarts > 0
            cause = post_mortem.explain(
                cause, known, nodes, state.now, has_restarts, attempt.stop, attempt.checking
            )
            cause = verdicts.add_to(cause, self._set_up.flaws, nodes, attempt.checking)
            failed_on = torn_checkpoints.find_failed_on(cause, self.log.torn_before)
            cause = (torn_checkpoints.blame(cause, failed_on) if failed_on else cause).adding(*torn)
        state.history.close(cause or attempt.cut, nodes)
        stacks = state.history.attempts[-1].stacks
        if cause and cause.cause is Cause.HANG and stacks:
            state.order(Say(f"the ranks' last stacks:\n{describe_stacks(stacks, STACKS_SHOWN)}"))
        return cause, failed_on

    def _find_dispensable(self, cause: Incident) -> Member | None:
        """The node on which the incident lies, if the job can do without it."""
        terms, incidents = self._state.terms, self._state.incidents
        if self._roster.size <= terms.policy.min_nodes:
            return None
        others = (each for each in self._roster.placed if each.node.id != terms.beside)
        if cause.rank is not None:
            return next((each for each in others if cause.rank in each.snapshot().ranks), None)
        reported = incidents.root_cause  # as it was before the post-mortem
        reporters = incidents.sources_of(reported) if reported and reported.rank is None else ()
        return next((each for each in others if each.node.id in reporters), None)

    def _sum_up(
        self, attempt: JobAttempt, cause: Incident | None, records: Sequence[NodeRecord]
    ) -> TrackRecord:
        exclusions, snapshots = self._exclusions, attempt.snapshots()
        exclusions.review()
        ends = (end for node in snapshots for end in node.status.ends)
        return TrackRecord(
            self.log.failures_with(cause, records, attempt.checking, self._state.now),
            size=len(attempt.nodes),
            fit_nodes=exclusions.fit_nodes(),
            losses=exclusions.losses_among(attempt.nodes),
            common_loss=exclusions.find_common_loss(),
            has_run=attempt.number > 0 or any(end.returncode is not None for end in ends),
            is_batch_host_taken=exclusions.is_batch_host_taken,
        )

    def _move(self, step: NextStep, nodes: Sequence[Member]) -> Moves:
        """The roster itself puts spares into the gaps."""
        roster, partner = self._roster, ""
        if step.finding is None:
            return Moves()
        suspect = next((each for each in nodes if each.node.name in step.finding.nodes), None)
        if suspect and step.cure is Cure.TRY_SPARE:
            roster.relieve(suspect)
        if suspect and step.cure is Cure.EXCHANGE:
            partner = roster.exchange(suspect).node.name
        newcomers = [each.node.name for each in roster.choose() if not each.placement]
        return Moves(newcomers, partner, roster.size)

    def _tell(self, step: NextStep, cause: Incident | None, notice: Say) -> None:
        state = self._state
        if step.finding and step.cause:
            cause = step.cause  # the judgement may have found a better one
            if step.cure.goes_on:
                state.say(f"attempt {self.log.number} failed: {cause.in_full()}")
            state.announce("failure", f"{cause}; {notice.text}", cause)
            if step.cure in (Cure.SWAP, Cure.SHRINK):
                state.announce("swap", notice.text, cause, step.finding.nodes)
        elif cause:
            if cause.cause not in (*PLANNED, Cause.SIGNAL):
                state.announce("failure", str(cause), cause)
            if step.cure.goes_on and cause.cause in (Cause.NODE_LOST, Cause.NODE_LEFT):
                state.announce("swap", notice.text, cause, [cause.host])
        if step.cure.goes_on:
            state.say(notice)

    def _prepare_restart(self, step: NextStep, notice: Say, checking: bool) -> None:
        state, cause, torn = self._state, step.cause, step.set_aside
        if cause is None:
            return
        if cause.cause is Cause.NODE_LOST:
            self._roster.note_loss(cause)  # with its advice, should no other node come
        self._pause.begin(step.pause, next_step.cause_if_put_off(cause), state.now)
        self._last_set_aside = torn.path if torn else ""
        if torn or (state.terms.policy.prepares_restarts and not checking):
            self.is_preparing = True
            text = f"{cause}; {notice.text}" if step.finding else str(cause)
            failure = JobEvent("failure", text, root_cause_of(cause))
            state.order(PrepareRestart(failure, (torn.path, *torn.companions) if torn else ()))


def _explained(step: NextStep, *details: str) -> NextStep:
    """The root cause of a job that ends says why nothing follows."""
    return replace(step, cause=step.cause.adding(*filter(None, details))) if step.cause else step


def _record_of(member: Member, cause: Incident | None) -> NodeRecord:
    snapshot = member.snapshot()
    answered = [gpu for gpu in snapshot.status.gpus if not gpu.silent]  # a slow driver is no proof
    return NodeRecord(
        member.node.name,
        member.place or 0,
        snapshot.ranks,
        snapshot.status.incidents,
        gpu_health.describe_breakdown(answered) or verdicts.find_broken_link(snapshot, cause),
    )
