"""The head's state machine: it takes the job through `transitions.py`, to one verdict."""

import math
import signal

from msgspec.structs import replace

from safelaunch_agent.diagnosis.hangs.stalls import Stall
from safelaunch_agent.head.aftermath import Aftermath
from safelaunch_agent.head.directives import Directives
from safelaunch_agent.head.exclusions import Exclusions
from safelaunch_agent.head.fencing import Fencing
from safelaunch_agent.head.gathering import Gathering
from safelaunch_agent.head.job_attempt import JobAttempt
from safelaunch_agent.head.job_state import Errand, JobState
from safelaunch_agent.head.membership import Membership
from safelaunch_agent.head.outsiders import Outsiders
from safelaunch_agent.head.set_up_review import SetUpReview, adding_links
from safelaunch_agent.head.terms import JobTerms
from safelaunch_agent.head.transitions import STAGE_NEEDED, Trigger
from safelaunch_agent.model import events, instructions
from safelaunch_agent.model.checkpoints import CheckpointsSeen
from safelaunch_agent.model.events import CoordinatorEvent
from safelaunch_agent.model.incidents import (
    PAUSE,
    STOP_AT_LIMIT,
    Cause,
    Incident,
    Verdict,
    stop_request,
)
from safelaunch_agent.model.instructions import CoordinatorInstruction
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.model.messages import AgentKilled, NodeStatus
from safelaunch_agent.model.notices import Level, Say
from safelaunch_agent.model.phases import Phase, Stage
from safelaunch_agent.recovery.cures import Cure
from safelaunch_agent.recovery.next_step import NextStep


class Coordinator:
    """Messages are only recorded. A `Tick` decides, so one pass serves a burst of them."""

    def __init__(self, terms: JobTerms, now: float) -> None:
        self.state = state = JobState(terms, now)
        self.has_news = False  # a tick now would do more than keep time
        self._fencing = Fencing(state)
        self._membership = Membership(
            state, self._fencing, lambda member, loss: self._exclusions.note_loss(member, loss)
        )
        self._exclusions: Exclusions = Exclusions(state, self._membership, self._fencing)
        self._outsiders = Outsiders(state, self._membership)
        self._gathering = Gathering(state, self._fencing)
        self._set_up = SetUpReview(state)
        self._aftermath = Aftermath(
            state, self._membership, self._exclusions, self._fencing, self._set_up
        )
        self._directives = Directives(state, self._fencing)

    @property
    def stalls(self) -> list[Stall]:
        """As of the last review."""
        attempt = self.state.attempt
        return attempt.hang_watch.stalls if attempt and self.state.phase is Phase.RUNNING else []

    @property
    def is_paused(self) -> bool:
        return self._aftermath.is_paused

    def handle(self, event: CoordinatorEvent, now: float) -> list[CoordinatorInstruction]:
        state = self.state
        state.advance_to(now)
        match event:
            case NodeStatus():
                listener = self._membership if state.trusts(event.node.id) else self._outsiders
                self.has_news |= listener.hear(replace(event, facts=None) if event.facts else event)
                if event.facts:
                    self._set_up.hear(event.node.id, event.facts)
            case events.BackendAnswered():  # a heartbeat too, and no news
                self._fencing.hear_backend()
            case events.Tick():
                self._tick()
            case _:
                self._hear(event)
                self.has_news = True
        orders = state.take_orders()
        return list(map(self._outsiders.censor, orders)) if state.terms.is_open else orders

    def _hear(self, event: CoordinatorEvent) -> None:
        state = self.state
        match event:
            case AgentKilled():
                self._membership.hear_guard(event)
            case events.HungUp():
                self._membership.hear_hang_up(event)
            case events.Signalled():
                if stop := state.signals.hear(event, state.now):
                    self._report(stop_request(state.terms.host, stop.number, stop.by_ctl))
            case events.Preempted(grace):
                self._on_preemption(grace)
            case events.Fault(Incident(cause=Cause.RESTART_REQUESTED)) if self.is_paused:
                self._aftermath.end_pause("as safelaunch-ctl has asked")
            case events.Fault(incident):
                self._report(incident)
            case events.SlurmAnswered():
                self._fencing.hear_slurm()
            case events.NodesUnfit():
                self._exclusions.hear_slurm(event)
            case events.StepEnded(exit_code):
                self._exclusions.hear_steps_end(exit_code)
            case CheckpointsSeen():
                self._aftermath.log.hear_checkpoints(event)
            case events.RestartPrepared():
                self._aftermath.hear_prepared()
            case events.LimitNear():
                state.deadline.hear(event, state.now)
            case events.RequeueSettled(verdict):
                self._pronounce(verdict)
            case events.ReportWritten() if state.conclusion:
                state.conclude(state.conclusion.verdict, awaits=None)

    def _report(self, incident: Incident) -> None:
        self.state.incidents.report(self.state.terms.id, incident)

    def _on_preemption(self, grace: float) -> None:
        """It stops the whole job, even if so far one node has had the signal."""
        state, signals = self.state, self.state.signals
        if not signals.preemption_grace:
            signals.grant(grace)
            limit = state.terms.timeouts.grace(signal.SIGTERM, grace)
            time = f"{limit:g} s" if limit < math.inf else "until SLURM ends it"
            state.say(f"SLURM preempts the job; the ranks have {time} to save")
        if signals.stop is None:
            signals.stop_job(signal.SIGTERM)
            self._report(stop_request(state.terms.host, signal.SIGTERM, by_ctl=False))

    def _tick(self) -> None:
        state = self.state
        if self._membership.drop_silent_nodes() or self.has_news or not self._is_calm():
            self._advance()
            self._fencing.review()
            if state.published_verdict or not state.conclusion:
                self._directives.compose()
        self._directives.broadcast()
        self.has_news = False

    def _is_calm(self) -> bool:
        """Then time alone changes nothing, and a tick need not go through every node."""
        state, attempt = self.state, self.state.attempt
        if attempt is None or state.phase is not Phase.RUNNING:
            return False
        is_busy = attempt.someone_waits or attempt.review_is_due(state.now)
        is_busy |= state.deadline.warning is not None
        return not (is_busy or state.incidents or self._gathering.in_last_call)

    # From phase to phase

    def _advance(self) -> None:
        state = self.state
        if not state.conclusion:
            self._exclusions.review()
            self._aftermath.hear_signals()
        if state.attempt and state.phase not in (Phase.GATHERING, Phase.FINISHED):
            self._follow(state.attempt)
        if state.phase is Phase.GATHERING:
            self._gather()
        if state.conclusion and state.published_verdict and not state.roster.members:
            state.order(instructions.Exit(state.conclusion.verdict))

    def _gather(self) -> None:
        state, aftermath = self.state, self._aftermath
        obstacle = state.incidents.root_cause or self._fencing.veto or aftermath.put_off
        outcome = obstacle or self._gathering.is_complete()
        if isinstance(outcome, Incident):
            self._finish(aftermath.after_gathering(outcome))
        elif outcome and self._fencing.awaits_slurm:
            if state.reminder.due(state.now):
                state.order(Say("waiting for SLURM, which may have requeued the job without us"))
        elif outcome and not (aftermath.is_paused or aftermath.is_preparing):
            self._start()

    def _start(self) -> None:
        state, roster, number = self.state, self.state.roster, self.state.attempt_number + 1
        self._exclusions.relieve_dead_ports()
        checking = state.terms.policy.check is not Check.NONE and not roster.all_checked()
        roster.place(number, state.restarts, checking)
        self._gathering.end_last_call()
        self._fencing.begin_attempt()
        self._outsiders.begin_attempt()
        state.begin(JobAttempt(number, checking, roster.placed, roster.pace, state.now))
        self._aftermath.begin_attempt()
        self._set_up.begin_attempt(roster.placed, checking)
        state.order(instructions.LendPort())

    def _follow(self, attempt: JobAttempt) -> None:
        state = self.state
        if state.phase is Phase.RUNNING:
            self._gathering.consider_growing()
            self._look_for_hangs(attempt)
            self._yield_to_rival()
            self._stop_before_limit()
        has_failed = state.awaits(Trigger.FAILURE) and state.incidents.root_cause
        if has_failed and not self._aftermath.lets_others_fail():
            attempt.note_stop(state.now)
            self._aftermath.log.note_stop(state.restart_is_planned, state.now)
            state.take(Trigger.FAILURE)
        if self._all_have_reached(Trigger.ALL_REAPED):
            if taken_back := attempt.hang_watch.conclude():
                state.say(taken_back)
            state.take(Trigger.ALL_REAPED)
        if self._all_have_reached(Trigger.ALL_CLEAR):
            state.take(Trigger.ALL_CLEAR)
            if not attempt.checking and (attempt.stop or state.terms.policy.settles_requeue):
                self._aftermath.log.look_for_checkpoints()
        if state.phase is Phase.CLOSING and self._is_over():
            self._take(self._aftermath.after_attempt(attempt))
        else:
            self._watch_the_ending(attempt)

    def _all_have_reached(self, trigger: Trigger) -> bool:
        state = self.state
        return state.awaits(trigger) and state.roster.slowest_stage >= STAGE_NEEDED[trigger]

    def _is_over(self) -> bool:
        """The store has closed, and all is known that bears on what follows."""
        state = self.state
        is_open = any(each.hosts_store for each in state.roster.statuses)
        awaits_news = self._aftermath.log.awaits_evidence or state.signals.stop_may_come(state.now)
        return not (is_open or awaits_news)

    def _take(self, step: NextStep) -> None:
        if step.cure.goes_on:
            self.state.order(instructions.ReclaimPort())
            self.state.restart(step.counts)
            self._exclusions.review()  # a node that was found bad at the last moment
        else:
            self._finish(step)

    def _finish(self, step: NextStep) -> None:
        state = self.state
        ends = [end for each in state.roster.statuses for end in each.ends]
        verdict = Verdict(
            step.cause or (PAUSE if any(end.has_work_left for end in ends) else None),
            after_warning=step.cause is None and any(end.heeded_warning for end in ends),
            wants_requeue=step.cure is Cure.REQUEUE,
            has_saved=self._aftermath.log.progress.has_saved,
        )
        # Before any node can leave: its next command may be a new job on the same port.
        state.order(instructions.ReleasePorts())
        state.take(Trigger.VERDICT)
        if state.terms.policy.settles_requeue:
            state.conclude(verdict, Errand.REQUEUE)
            state.order(instructions.SettleRequeue(verdict))
        else:
            self._pronounce(verdict)

    def _pronounce(self, verdict: Verdict) -> None:
        self.state.conclude(verdict, Errand.REPORT if self.state.terms.writes_report else None)
        self.state.order(instructions.WriteReport(verdict))

    # Within a phase

    def _look_for_hangs(self, attempt: JobAttempt) -> None:
        state, roster = self.state, self.state.roster
        if not attempt.review_is_due(state.now) or state.incidents.root_cause:
            return
        finding = attempt.look_for_hangs(roster.statuses, roster.pace, state.now)
        if isinstance(finding, Incident):
            self._report(finding)
        elif finding and finding.level is Level.WARNING:
            finding = adding_links(finding, attempt.nodes, 2 * state.terms.timeouts.hang_warning)
            state.say(finding)
            state.announce("hang", finding.text)
        elif finding:
            state.say(finding)

    def _stop_before_limit(self) -> None:
        """Not once every script has returned: the job may still end in time."""
        state, roster = self.state, self.state.roster
        if not state.deadline.warning or state.incidents.root_cause:
            return
        is_heeded = any(each.heeds_warning for each in roster.statuses)
        if state.deadline.is_due(is_heeded, state.now) and roster.slowest_stage < Stage.RETURNED:
            state.say("stopping the ranks before the time limit")
            self._report(STOP_AT_LIMIT)

    def _yield_to_rival(self) -> None:
        """The ranks are killed for it, and must not pass for finished ones."""
        state, rivalry = self.state, self._fencing.rivalry
        if rivalry and not state.incidents.root_cause and state.roster.slowest_stage < Stage.REAPED:
            self._report(rivalry)

    def _watch_the_ending(self, attempt: JobAttempt) -> None:
        state, roster = self.state, self.state.roster
        was_calm = state.phase is Phase.RUNNING and not attempt.someone_waits
        has_begun = not was_calm and roster.slowest_stage >= Stage.RETURNED
        attempt.watch_the_ending(roster.statuses, has_begun, state.now)
        if was_calm:
            state.begin_wait()
        elif state.reminder.due(state.now):
            state.order(Say(f"waiting for {roster.describe_unfinished()}"))
