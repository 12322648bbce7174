"""The head's state machine: it takes the job through `transitions.py`, to one verdict."""

from safelaunch_agent.diagnosis.failures import post_mortem
from safelaunch_agent.diagnosis.hangs.stalls import Stall
from safelaunch_agent.diagnosis.hangs.watch import HangWatch
from safelaunch_agent.model.events import (
    BackendAnswered,
    CoordinatorEvent,
    Fault,
    HungUp,
    Preempted,
    ReportWritten,
    RequeueSettled,
    StoreExited,
    StoreSeen,
    Tick,
)
from safelaunch_agent.model.incidents import Cause, Incident, Verdict
from safelaunch_agent.model.instructions import (
    CoordinatorInstruction,
    Exit,
    ReleasePorts,
    SettleRequeue,
    WriteReport,
)
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.model.messages import AgentKilled, NodeStatus
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.notices import Level, Say
from safelaunch_agent.model.outlook import Hold
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.model.phases import Phase, Stage
from safelaunch_agent.model.reminder import Reminder
from safelaunch_agent.model.stacks import describe_stacks
from safelaunch_agent.protocol.directives import Directives
from safelaunch_agent.protocol.exit_clock import ExitClock
from safelaunch_agent.protocol.fencing import Fencing
from safelaunch_agent.protocol.gathering import Gathering
from safelaunch_agent.protocol.job_state import PLANNED, JobState, JobTerms
from safelaunch_agent.protocol.membership import Membership
from safelaunch_agent.protocol.outsiders import Outsiders
from safelaunch_agent.protocol.recovering import Recovering
from safelaunch_agent.protocol.roster import Member, Roster
from safelaunch_agent.protocol.store_watch import StoreWatch
from safelaunch_agent.protocol.transitions import STAGE_NEEDED, TRANSITIONS, Trigger
from safelaunch_agent.recovery import restarts

STACKS_SHOWN = 6


class Coordinator:
    """Messages are only recorded. A `Tick` decides, so one pass serves a burst of them."""

    def __init__(self, job: JobTerms, now: float) -> None:
        roster = Roster(job.head, head_has_ranks=not job.recovery)
        pace = Pace(job.timeouts).grown_to(job.head.min_nodes)
        self.state = JobState(job, roster, now, Reminder(now), pace)
        self._fencing = Fencing(self.state)
        self._membership = Membership(self.state, self._fencing)
        self._outsiders = Outsiders(self.state, self._membership)
        self._gathering = Gathering(self.state)
        self._directives = Directives(self.state)
        self._hang_watch = HangWatch(pace)
        self._exit_clock = ExitClock(job.timeouts.exit, now)
        self._stop: post_mortem.Stop | None = None  # of the present attempt
        self._participants: list[Member] = []  # those placed in the attempt, lost ones included
        self._store = StoreWatch(
            job.timeouts.heartbeat, lambda order: self.state.out.append(order), self._on_store_lost
        )
        self.recovery = job.recovery and Recovering(self.state, job.recovery, self._membership)
        self._someone_waits = False  # a rank or a node is done, and others are not

    def handle(self, event: CoordinatorEvent, now: float) -> list[CoordinatorInstruction]:
        state = self.state
        state.now = now
        if isinstance(event, NodeStatus) and not state.trusts(event.node.id):
            self._outsiders.hear(event)
            return self._take_orders()
        if isinstance(event, NodeStatus) and self._membership.take_heartbeat(event):
            return []
        if isinstance(event, BackendAnswered):  # a heartbeat too, and no news
            self._fencing.hear_backend()
            return []
        state.has_news |= not isinstance(event, Tick)
        match event:
            case NodeStatus():
                self._membership.on_status(event)
            case AgentKilled():
                self._membership.on_agent_killed(event)
            case HungUp():
                self._membership.on_hang_up(event)
            case StoreSeen() | StoreExited():
                self._store.hear(event, now)
            case Preempted(grace):
                self._membership.on_preemption(grace)
            case RequeueSettled(verdict):
                self._pronounce(verdict)
            case ReportWritten():
                state.awaits_report = False
            case Fault(Incident(cause=Cause.RESTART_REQUESTED)) if self.recovery and self.is_paused:
                self.recovery.pause.end("as safelaunch-ctl has asked")
            case Fault(incident):
                state.incidents[state.job.head.id, None, incident.cause] = incident
            case Tick():
                self._membership.drop_silent_nodes()
                self._store.check(now)
                if state.has_news or not self._is_calm():
                    self._advance()
                    self._fencing.review()
                    if not state.withholds_verdict:
                        self._directives.compose(self._exit_clock, self._hang_watch)
                self._directives.broadcast()
                state.has_news = False
            case _ if self.recovery:
                self.recovery.hear(event)
        return self._take_orders()

    def _take_orders(self) -> list[CoordinatorInstruction]:
        state = self.state
        out, state.out = state.out, []
        return list(map(self._outsiders.censor, out)) if state.job.is_open else out

    def snapshots(self) -> list[NodeSnapshot]:
        return [member.snapshot() for member in self._participants]

    @property
    def stalls(self) -> list[Stall]:
        """As of the last review."""
        return self._hang_watch.stalls if self.state.phase is Phase.RUNNING else []

    @property
    def is_paused(self) -> bool:
        return bool(self.recovery and self.recovery.pause.is_on)

    def _is_calm(self) -> bool:
        """Then time alone changes nothing, and a tick need not go through every node."""
        return self.state.phase is Phase.RUNNING and not (
            self._someone_waits
            or self.state.incidents
            or self._review_is_due()
            or self._gathering.in_last_call
        )

    def _review_is_due(self) -> bool:
        state, watch = self.state, self._hang_watch
        return (state.someone_is_still or watch.is_busy) and watch.is_due(state.now)

    # From phase to phase

    def _advance(self) -> None:
        state, recovery = self.state, self.recovery
        if recovery and not state.verdict:
            recovery.review()
        if state.phase is Phase.RUNNING:
            self._gathering.consider_growing()
            self._look_for_hangs()
        if self._awaits(Trigger.FAILURE) and state.root_cause():
            self._stop_attempt()
        if self._all_have_reached(Trigger.ALL_REAPED):
            self._say(self._hang_watch.conclude())
            self._take(Trigger.ALL_REAPED)
        if self._all_have_reached(Trigger.ALL_CLEAR):
            self._take(Trigger.ALL_CLEAR)
            if not recovery:  # else its host closes it, when it hears of this phase
                self._store.close()
        if state.phase is Phase.CLOSING and self._has_closed() and not state.stop_may_come:
            self._restart_or_finish()
        if state.phase is Phase.GATHERING:
            put_off = recovery and recovery.pause.left_to_next_allocation
            outcome = (
                state.root_cause() or self._fencing.veto or put_off or self._gathering.is_complete()
            )
            if isinstance(outcome, Incident):
                self._finish(recovery.after_gathering(outcome) if recovery else outcome)
            elif outcome and not (self.is_paused or (recovery and recovery.awaits_evidence)):
                self._start()
        elif state.phase is not Phase.FINISHED:
            self._watch_the_ending()
        if state.verdict and not state.roster.members:
            state.out.append(Exit(state.verdict))

    def _awaits(self, trigger: Trigger) -> bool:
        return (self.state.phase, trigger) in TRANSITIONS

    def _all_have_reached(self, trigger: Trigger) -> bool:
        return self._awaits(trigger) and self.state.slowest_stage() >= STAGE_NEEDED[trigger]

    def _take(self, trigger: Trigger) -> None:
        state = self.state
        state.phase = TRANSITIONS[state.phase, trigger]
        state.history.note(state.phase.value, state.now)
        state.reminder = Reminder(state.now)

    def _start(self) -> None:
        state = self.state
        state.attempt, state.cut, self._stop = state.attempt + 1, None, None
        self._gathering.place_nodes()
        self._fencing.begin_attempt()
        self._outsiders.let_in_placed_nodes()
        self._participants = state.roster.placed
        self._exit_clock = ExitClock(state.job.timeouts.exit, state.now)
        self._hang_watch = HangWatch(state.pace)
        state.history.begin(state.attempt)
        if self.recovery:
            self.recovery.begin_attempt()
        else:
            self._store.open()
        self._take(Trigger.ENOUGH_NODES)

    def _stop_attempt(self) -> None:
        if self.recovery:
            if self.recovery.lets_others_fail():
                return
            self.recovery.note_failure()
        self._stop = post_mortem.Stop(self.state.now, self._hang_watch.standing_warning)
        self._take(Trigger.FAILURE)

    def _has_closed(self) -> bool:
        if self.recovery:
            hosted = any(each.hosts_store for each in self.state.statuses())
            return not hosted and not self.recovery.awaits_evidence
        return not self._store.is_open

    def _restart_or_finish(self) -> None:
        state, cause = self.state, self._settle_root_cause()
        if state.checking and cause is None:
            for member in state.roster.placed:
                member.checked = True
        unfit = self._membership.find_dispensable(cause) if state.checking and cause else None
        step = restarts.decide(
            restarts.EndedAttempt(
                cause,
                list(state.incidents.values()),
                state.job.check if state.checking else Check.NONE,
                stop_requested=state.stop_signal is not None,
                all_checked=state.roster.all_checked(),
                can_replace_nodes=state.can_replace_nodes(),
                short_for_good=state.is_short_for_good,
                can_lose_culprit=unfit is not None,
            ),
            state.restarts,
            state.job.max_restarts,
        )
        if self.recovery:
            step = self.recovery.after_attempt(cause, self._participants, step)
        elif cause and cause.cause not in (*PLANNED, Cause.SIGNAL):
            state.announce("failure", str(cause), cause)
        if isinstance(step, restarts.Restart):
            step = self._fencing.veto or step
        if not isinstance(step, restarts.Restart):
            self._finish(step or state.cut)
            return
        if unfit and step.without_culprit:
            self._membership.expel(unfit, Verdict(cause))
        if cause and cause.cause is Cause.NODE_LOST:
            state.last_loss = cause  # with its advice, should no other node come
        if not self.recovery and cause and cause.cause in (Cause.NODE_LOST, Cause.NODE_LEFT):
            state.announce("swap", step.notice, cause, [cause.host])
        state.restarts += step.counts
        self._say(Say(step.notice))
        state.incidents.clear()
        self._take(Trigger.RESTART)

    def _finish(self, cause: Incident | None) -> None:
        state = self.state
        heeded = any(end.heeded_warning for each in state.statuses() for end in each.ends)
        wants_requeue = bool(self.recovery and self.recovery.curing.wants_requeue)
        verdict = Verdict(cause, heeded and cause is None, wants_requeue)
        # Before any node can leave: its next command may be a new job on the same port.
        state.out.append(ReleasePorts())
        self._take(Trigger.VERDICT)
        if state.job.may_requeue:
            state.verdict, state.awaits_requeue = verdict.abridged(), True
            state.out.append(SettleRequeue(verdict))
        else:
            self._pronounce(verdict)

    def _pronounce(self, verdict: Verdict) -> None:
        state = self.state
        state.verdict, state.heads_verdict = verdict.abridged(), verdict
        state.awaits_requeue, state.awaits_report = False, state.job.writes_report
        state.out.append(WriteReport(verdict))

    # Within a phase

    def _on_store_lost(self, what: str) -> None:
        state = self.state
        if state.phase is Phase.RUNNING:
            state.note(state.job.head, Cause.STORE_DIED, what)
            state.has_news = True

    def _look_for_hangs(self) -> None:
        state, watch = self.state, self._hang_watch
        if not self._review_is_due() or state.root_cause():
            return
        watch.pace = state.pace
        state.someone_is_still = any(each.still_ranks for each in state.statuses())
        finding = watch.review(self.snapshots(), state.now)
        if isinstance(finding, Incident):
            state.incidents[state.job.head.id, finding.rank, finding.cause] = finding
        elif finding:
            state.say(finding)
            if finding.level is Level.WARNING:
                state.announce("hang", finding.text)

    def _watch_the_ending(self) -> None:
        state = self.state
        statuses = state.statuses()
        was_calm = state.phase is Phase.RUNNING and not self._someone_waits
        all_returned = state.slowest_stage() >= Stage.RETURNED
        hold = max((status.hold for status in statuses), default=Hold.NOTHING)
        hold = hold if all_returned and not was_calm else Hold.WORKING
        sleeps = (each.asleep_until - each.clock for each in statuses if each.asleep_until)
        self._exit_clock.advance(hold, max(sleeps, default=0.0), state.now)

        self._someone_waits = any(each.finishing or each.stage >= Stage.REAPED for each in statuses)
        if was_calm:
            state.reminder = Reminder(state.now)
        elif state.reminder.due(state.now):
            state.out.append(Say(f"waiting for {state.roster.describe_unfinished()}"))

    def _settle_root_cause(self) -> Incident | None:
        """As it is to be reported, now that every rank has ended."""
        state, nodes = self.state, self.snapshots()
        if cause := state.root_cause():
            known, has_restarts = list(state.incidents.values()), state.job.max_restarts > 0
            cause = post_mortem.explain(
                cause, known, nodes, state.now, has_restarts, self._stop, state.checking
            )
        state.history.close(cause or state.cut, nodes)
        stacks = state.history.attempts[-1].stacks
        if cause and cause.cause is Cause.HANG and stacks:
            described = describe_stacks(stacks, STACKS_SHOWN)
            state.out.append(Say(f"the ranks' last stacks:\n{described}"))
        return cause

    def _say(self, notice: Say | None) -> None:
        if notice:
            self.state.say(notice.text)
