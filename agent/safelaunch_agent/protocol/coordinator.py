"""The head's state machine: it takes the job from phase to phase, and to one verdict."""

from collections.abc import Callable

from safelaunch_agent.protocol.detective import Detective, Testimony
from safelaunch_agent.protocol.directing import Director
from safelaunch_agent.protocol.events import CoordinatorEvent, Fault, HungUp, StoreExited, Tick
from safelaunch_agent.protocol.exit_clock import ExitClock
from safelaunch_agent.protocol.history import History
from safelaunch_agent.protocol.incidents import Blame, Cause, Incident, Verdict
from safelaunch_agent.protocol.instructions import (
    CloseStore,
    CoordinatorInstruction,
    Exit,
    OpenStore,
    ReleasePorts,
    Say,
    WriteReport,
)
from safelaunch_agent.protocol.job_state import Job, JobState
from safelaunch_agent.protocol.membership import Membership
from safelaunch_agent.protocol.messages import Hold, LastWords, NodeStatus, Placement
from safelaunch_agent.protocol.phases import TRANSITIONS, Check, Phase, Stage
from safelaunch_agent.protocol.reminder import Reminder
from safelaunch_agent.protocol.roster import Member, Roster
from safelaunch_agent.protocol.stacks import describe_stacks
from safelaunch_agent.protocol.timeouts import Timeouts
from safelaunch_agent.protocol.wording import numbered, some_of

MEMBERSHIP_CHANGES = {Cause.NODE_JOINED, Cause.NODE_LEFT, Cause.NODE_LOST}
NO_FAILURES = {*MEMBERSHIP_CHANGES, Cause.RESTART_REQUESTED}
NO_USE_RESTARTING = {Cause.BAD_INPUT, Cause.SIGNAL, Cause.NODE_BROKEN}
STACKS_SHOWN = 6


class Coordinator:
    """Messages are only recorded. A `Tick` decides, so one pass serves a burst of them."""

    def __init__(
        self, job: Job, blame: Blame, new_detective: Callable[[Timeouts], Detective], now: float
    ) -> None:
        self.state = JobState(job, Roster(job.head), now)
        self.history = History()
        self._membership = Membership(self.state)
        self._director = Director(self.state)
        self._blame = blame
        self._new_detective = new_detective
        self._detective = new_detective(job.timeouts)
        self._next_review = now
        self._witnesses: list[Member] = []  # those placed in the attempt, lost ones included
        self._reminder = Reminder(now)
        self._last_call_since: float | None = None
        self._exit_clock = ExitClock(job.timeouts.exit, now)
        self._store_open = self._someone_waits = False

    def handle(self, event: CoordinatorEvent, now: float) -> list[CoordinatorInstruction]:
        state = self.state
        state.now = now
        if isinstance(event, NodeStatus) and self._membership.take_heartbeat(event):
            return []
        state.has_news |= not isinstance(event, Tick)
        match event:
            case NodeStatus():
                self._membership.on_status(event)
            case LastWords():
                self._membership.on_last_words(event)
            case HungUp(node_id):
                if member := state.roster.members.get(node_id):
                    member.hung_up, member.heard = not member.killed, now
            case StoreExited(how):
                self._store_open = False
                if state.phase is Phase.RUNNING:
                    state.note(state.job.head, Cause.STORE_DIED, f"the store's process {how}")
            case Fault(incident):
                state.incidents[state.job.head.id, None, incident.cause] = incident
            case Tick():
                self._membership.drop_silent_nodes()
                if state.has_news or not self._is_calm():
                    self._advance()
                    self._director.compose(self._exit_clock, self._detective)
                self._director.broadcast()
                state.has_news = False
        out, state.out = state.out, []
        return out

    def _is_calm(self) -> bool:
        """Then time alone changes nothing, and a tick need not go through every node."""
        return self.state.phase is Phase.RUNNING and not (
            self._someone_waits
            or self.state.someone_is_still
            or self._detective.has_case
            or self._last_call_since is not None
        )

    # Phases

    def _advance(self) -> None:
        state = self.state
        if state.phase is Phase.RUNNING:
            self._consider_growing()
            self._look_for_hangs()
        if state.phase in (Phase.RUNNING, Phase.SWEEPING) and self._root_cause():
            self._enter(Phase.STOPPING)
        if state.phase is Phase.RUNNING and state.slowest_stage() >= Stage.REAPED:
            self._say(self._detective.conclude())
            self._enter(Phase.SWEEPING)
        if state.phase in (Phase.STOPPING, Phase.SWEEPING) and state.slowest_stage() >= Stage.CLEAR:
            self._enter(Phase.CLOSING)
            state.out.append(CloseStore())
        if state.phase is Phase.CLOSING and not self._store_open:
            self._restart_or_finish()
        if state.phase is Phase.GATHERING:
            self._gather()
        elif state.phase is not Phase.FINISHED:
            self._watch_the_ending()
        if state.verdict and not state.roster.members:
            state.out.append(Exit(state.verdict))

    def _gather(self) -> None:
        state = self.state
        head, timeouts = state.job.head, state.job.timeouts
        if cause := self._root_cause():
            self._finish(cause)
        elif len(state.roster.members) >= head.min_nodes and head.id in state.roster.members:
            if state.attempt >= 0 or self._last_call_is_over():
                self._start()
            elif self._reminder.due(state.now):
                have = f"{len(state.roster.members)} of up to {head.max_nodes} nodes are here"
                limit = f"{timeouts.last_call:g} s (last_call_timeout)"
                state.out.append(Say(f"waiting for more nodes for {limit}; {have}"))
        else:
            self._last_call_since = None
            if state.now - self._reminder.since >= timeouts.join:
                what = f"gave up after waiting {timeouts.join:g} s for {self._describe_missing()}"
                self._finish(Incident(Cause.JOIN_TIMEOUT, head.host, what))
            elif self._reminder.due(state.now):
                state.out.append(Say(f"waiting for {self._describe_missing()}"))

    def _describe_missing(self) -> str:
        return f"{self.state.roster.describe_missing()}, listening on {self.state.job.listening_on}"

    def _last_call_is_over(self) -> bool:
        state = self.state
        if self._last_call_since is None:
            self._last_call_since = state.now
        full = len(state.roster.members) >= state.job.head.max_nodes
        return full or state.now - self._last_call_since >= state.job.timeouts.last_call

    def _start(self) -> None:
        state = self.state
        job = state.job
        state.attempt += 1
        self._last_call_since = None
        self._exit_clock = ExitClock(job.timeouts.exit, state.now)
        addresses = (member.node.head_address for member in state.roster.members.values())
        reached_at = next(filter(None, addresses), None)
        address = job.master_addr or reached_at or "127.0.0.1"
        unchecked = any(not member.checked for member in state.roster.choose())
        state.checking = unchecked and job.check is not Check.NONE
        state.roster.place(
            Placement(
                state.attempt,
                state.restarts,
                job.max_restarts,
                job.run_id,
                address,
                job.store_port,
                head_address=reached_at,
                checking=state.checking,
            )
        )
        self._detective = self._new_detective(job.timeouts)
        self._witnesses = state.roster.placed
        self.history.begin(state.attempt)
        self._store_open = True
        state.out.append(OpenStore())
        self._enter(Phase.RUNNING)

    def _consider_growing(self) -> None:
        state = self.state
        placed, spares = state.roster.placed, state.roster.spares
        ending = any(
            member.progress and (member.status.finishing or member.status.stage > Stage.RUNNING)
            for member in placed
        )
        if not spares or len(placed) >= state.job.head.max_nodes or ending or state.checking:
            self._last_call_since = None
        elif self._last_call_is_over():
            state.note(spares[0].node, Cause.NODE_JOINED, "joined the job")

    def _look_for_hangs(self) -> None:
        state = self.state
        due = state.now >= self._next_review or self._detective.survey
        if (
            not due
            or self._root_cause()
            or not (state.someone_is_still or self._detective.has_case)
        ):
            return
        self._next_review = state.now + state.job.timeouts.beat_interval / 2.5
        state.someone_is_still = any(each.standings for each in state.statuses())
        finding = self._detective.review(self.testimonies(), state.now)
        if isinstance(finding, Incident):
            state.incidents[state.job.head.id, finding.rank, finding.cause] = finding
        else:
            self._say(finding)

    def _close_the_case(self) -> Incident | None:
        state = self.state
        cause, nodes = self._root_cause(), self.testimonies()
        if cause:
            cause = self._detective.explain(cause, list(state.incidents.values()), nodes, state.now)
        self.history.close(cause, nodes)
        stacks = self.history.attempts[-1].stacks
        if cause and cause.cause is Cause.HANG and stacks:
            state.out.append(
                Say(f"the ranks' last stacks:\n{describe_stacks(stacks, STACKS_SHOWN)}")
            )
        return cause

    def _restart_or_finish(self) -> None:
        state = self.state
        cause, budget = self._close_the_case(), state.job.max_restarts
        final = [each for each in state.incidents.values() if each.cause in NO_USE_RESTARTING]
        if state.checking:
            self._conclude_check(cause)
        elif cause is None:
            self._finish(cause)
        elif final:
            self._finish(final[0] if cause.cause in NO_FAILURES else cause)
        elif cause.cause is Cause.RESTART_REQUESTED:
            self._regather("restarting, as safelaunch-ctl has asked")
        elif cause.cause in MEMBERSHIP_CHANGES and state.can_replace_nodes():
            self._regather(f"restarting with other nodes after {cause}")
        elif state.restarts < budget:
            state.restarts += 1
            self._regather(f"restart {state.restarts} of {budget} after {cause.in_full()}")
        else:
            self._finish(cause)

    def _conclude_check(self, cause: Incident | None) -> None:
        state = self.state
        if state.job.check is Check.ONLY or state.stop_signal:
            self._finish(cause)
        elif cause is None:
            for member in state.roster.placed:
                member.checked = True
            done = all(member.checked for member in state.roster.choose())
            self._regather("starting the script" if done else "checking again with the new nodes")
        elif cause.cause is Cause.RESTART_REQUESTED or (
            cause.cause in MEMBERSHIP_CHANGES and state.can_replace_nodes()
        ):
            self._regather(f"checking again after {cause}")
        elif self._membership.drop_unfit(cause):
            self._regather(f"warning: going on without a node that failed its check: {cause}")
        else:
            self._finish(cause)

    def _regather(self, notice: str) -> None:
        self._say(Say(notice))
        self.state.incidents.clear()
        self._enter(Phase.GATHERING)

    def _finish(self, cause: Incident | None) -> None:
        state = self.state
        heeded = any(end.heeded_warning for each in state.statuses() for end in each.ends)
        state.verdict = Verdict(cause, after_warning=heeded and cause is None)
        # Before any node can leave: its next command may be a new job on the same port.
        state.out.append(ReleasePorts())
        self._enter(Phase.FINISHED)
        state.out.append(WriteReport(state.verdict))

    def _enter(self, phase: Phase) -> None:
        state = self.state
        assert phase in TRANSITIONS[state.phase], f"{state.phase} -> {phase}"
        state.phase = phase
        self.history.note(phase.value, state.now)
        self._reminder = Reminder(state.now)

    # The ending

    def _watch_the_ending(self) -> None:
        state = self.state
        statuses = state.statuses()
        was_calm = state.phase is Phase.RUNNING and not self._someone_waits
        all_returned = state.slowest_stage() >= Stage.RETURNED
        hold = max((status.hold for status in statuses), default=Hold.NOTHING)
        self._exit_clock.advance(hold if all_returned and not was_calm else Hold.WORKING, state.now)

        self._someone_waits = any(each.finishing or each.stage >= Stage.REAPED for each in statuses)
        if was_calm:
            self._reminder = Reminder(state.now)
        elif self._reminder.due(state.now):
            state.out.append(Say(f"waiting for {self._describe_awaited()}"))

    def _describe_awaited(self) -> str:
        late = [member for member in self.state.roster.placed if member.stage < Stage.CLEAR]
        busy = [member for member in late if member.status.unfinished]
        hosts = some_of(dict.fromkeys(member.node.host for member in busy or late))
        if busy:
            ranks = (rank for member in busy for rank in member.status.unfinished)
            return f"{numbered('rank', ranks)} on {hosts} to end"
        return f"{hosts} to clean up" if late else "the store to close"

    # Bookkeeping

    def _say(self, notice: Say | None) -> None:
        if notice:
            self.state.out.append(notice)
            self.history.note(notice.text.partition("\n")[0], self.state.now)

    def testimonies(self) -> list[Testimony]:
        return [member.testimony() for member in self._witnesses]

    def _root_cause(self) -> Incident | None:
        return self._blame(list(self.state.incidents.values()))
