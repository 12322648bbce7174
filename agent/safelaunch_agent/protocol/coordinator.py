"""The head's state machine: it turns the nodes' statuses into one directive and one verdict."""

import signal
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from safelaunch_agent.protocol import demands, forwarding, stop_agreement
from safelaunch_agent.protocol.detective import Detective, Testimony
from safelaunch_agent.protocol.events import CoordinatorEvent, Fault, HungUp, StoreExited, Tick
from safelaunch_agent.protocol.exit_clock import ExitClock
from safelaunch_agent.protocol.history import History
from safelaunch_agent.protocol.incidents import (
    EXIT_BAD_INPUT,
    Blame,
    Cause,
    Incident,
    Verdict,
    stop_request,
)
from safelaunch_agent.protocol.instructions import (
    CloseStore,
    CoordinatorInstruction,
    Exit,
    OpenStore,
    ReleasePorts,
    Say,
    SendDirective,
    WriteReport,
)
from safelaunch_agent.protocol.messages import (
    Directive,
    Hold,
    LastWords,
    NodeInfo,
    NodeStatus,
    Placement,
)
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


@dataclass(frozen=True)
class Job:
    head: NodeInfo
    timeouts: Timeouts
    run_id: str
    listening_on: str
    store_port: int
    master_addr: str | None = None  # None takes the address by which the nodes reached the head
    max_restarts: int = 0
    check: Check = Check.NONE


class Coordinator:
    """Messages are only recorded. A `Tick` decides, so one pass serves a burst of them."""

    def __init__(
        self, job: Job, blame: Blame, new_detective: Callable[[Timeouts], Detective], now: float
    ) -> None:
        self._job = job
        self._blame = blame
        self._new_detective = new_detective
        self._detective = new_detective(job.timeouts)
        self._next_review = now
        self._witnesses: list[Member] = []  # those placed in the attempt, lost ones included
        self.history = History()
        self._now = now
        self._out: list[CoordinatorInstruction] = []
        self.roster = Roster(job.head)
        self._expelled: dict[str, Verdict] = {}
        self.phase = Phase.GATHERING
        self._reminder = Reminder(now)
        self._last_call_since: float | None = None
        self.attempt = -1
        self.restarts = 0
        self._checking = job.check is not Check.NONE
        self._incidents: dict[tuple[str, int | None, Cause], Incident] = {}
        self._exit_clock = ExitClock(job.timeouts.exit, now)
        self._store_open = False
        self._stop_signal: int | None = None
        self._kill_now = False
        self._signals: dict[int, int] = {}
        self._stop_call: int | None = None
        self.verdict: Verdict | None = None
        self._directive = Directive(self.phase)
        self._someone_waits = self._someone_is_still = False
        self._sent: Directive | None = None
        self._sent_at = now
        self._serial = 0
        self.has_news = False  # a tick now would do more than keep time

    def handle(self, event: CoordinatorEvent, now: float) -> list[CoordinatorInstruction]:
        self._now = now
        if isinstance(event, NodeStatus) and self._take_heartbeat(event):
            return []
        self.has_news = self.has_news or not isinstance(event, Tick)
        match event:
            case NodeStatus():
                self._on_status(event)
            case LastWords():
                self._on_last_words(event)
            case HungUp(node_id):
                if member := self.roster.members.get(node_id):
                    member.hung_up, member.heard = not member.killed, now
            case StoreExited(how):
                self._store_open = False
                if self.phase is Phase.RUNNING:
                    self._note(self._job.head, Cause.STORE_DIED, f"the store's process {how}")
            case Fault(incident):
                self._incidents[self._job.head.id, None, incident.cause] = incident
            case Tick():
                self._drop_silent_nodes()
                if self.has_news or not self._is_calm():
                    self._advance()
                    self._compose_directive()
                self._broadcast()
                self.has_news = False
        out, self._out = self._out, []
        return out

    def _take_heartbeat(self, status: NodeStatus) -> bool:
        """The short way, for a status with nothing new. Standings keep until the next review."""
        member = self.roster.members.get(status.node.id)
        if member is None or member.killed or status.stop_signal is not None:
            return False
        old = member.status
        if status.serial != old.serial:
            but_for_standings = replace(
                status, serial=old.serial, clock=old.clock, standings=old.standings
            )
            if status.serial < old.serial or but_for_standings != old:
                return False
        member.hear(status, self._now)
        self._someone_is_still |= bool(status.standings)
        return True

    def _is_calm(self) -> bool:
        """Then time alone changes nothing, and a tick need not go through every node."""
        return self.phase is Phase.RUNNING and not (
            self._someone_waits
            or self._someone_is_still
            or self._detective.has_case
            or self._last_call_since is not None
        )

    # Membership

    def _on_status(self, status: NodeStatus) -> None:
        member = self.roster.members.get(status.node.id) or self._admit(status)
        if member is None or member.killed or status.serial < member.status.serial:
            return
        if status.stage is Stage.LEAVING:  # it no longer repeats how its ranks ended
            old = member.status
            status = replace(status, standings=old.standings, stacks=old.stacks, ends=old.ends)
        member.hear(status, self._now)
        self._someone_is_still |= bool(status.standings)
        if member.progress and self.phase is not Phase.GATHERING:
            for incident in status.incidents:
                self._incidents[status.node.id, incident.rank, incident.cause] = incident
        if status.signals:
            self._signals = forwarding.merge([self._signals, status.signals])
        if status.stop_signal is not None:
            self._on_stop_request(member, status.stop_signal)
        if status.stage is Stage.LEAVING and status.node.id in self.roster.members:
            self._expel(member, self.verdict or Verdict(self._note_loss(member, "has left")))

    def _admit(self, status: NodeStatus) -> Member | None:
        node = status.node
        if node.id in self._expelled:
            self._send_away(node, self._expelled[node.id])
            return None
        own_job = (node.job_id, node.version) == (self._job.head.job_id, self._job.head.version)
        conflict = (
            self.roster.conflict(node)
            if own_job
            else "belongs to another job, or has another safelaunch"
        )
        if conflict:
            refusal = Incident(Cause.BAD_INPUT, node.host, conflict, EXIT_BAD_INPUT)
            if not own_job or self.attempt >= 0:
                self._send_away(node, Verdict(refusal))
                return None
            # The job cannot become complete without this node, so nobody should wait for that.
            self._incidents[node.id, None, refusal.cause] = refusal
        member = Member(status, self._now)
        self.roster.add(member)
        return member

    def _on_stop_request(self, member: Member, number: int) -> None:
        node, request = member.node, stop_request(member.node.host, number)
        is_spare = not member.placement and self.phase is not Phase.GATHERING
        if node.id != self._job.head.id and (is_spare or self._can_replace_nodes()):
            if member.placement and self.phase is Phase.RUNNING:
                self._note(node, Cause.NODE_LEFT, request.what)
            if self._stage(member) >= Stage.CLEAR and self._stop_signal is None:
                self._expel(member, Verdict(request))
        else:
            self._stop_signal = self._stop_signal or number
            self._kill_now |= member.status.kill_now
            self._incidents[node.id, None, request.cause] = request

    def _on_last_words(self, words: LastWords) -> None:
        if member := self.roster.members.get(words.node_id):
            member.killed, member.heard, member.hung_up = True, self._now, False
            loss = self._note_loss(member, "the agent was killed")
            if words.clear or self._stage(member) >= Stage.CLEAR:
                self._expel(member, Verdict(loss))

    def _drop_silent_nodes(self) -> None:
        impatient = self._stop_signal is not None or self.phase is Phase.FINISHED
        timeouts = self._job.timeouts
        recently = self._now - timeouts.silence_limit(impatient=True)
        for member in [each for each in self.roster.members.values() if each.heard < recently]:
            if timeouts.is_lost(self._now - member.heard, impatient or member.hung_up):
                limit = timeouts.silence_limit(impatient)
                what = (
                    "the agent is gone"
                    if member.hung_up
                    else f"the node was silent for {limit:g} s"
                )
                self._expel(member, Verdict(self._note_loss(member, what)))

    def _note_loss(self, member: Member, what: str) -> Incident:
        """A node whose ranks have all ended takes no work with it."""
        if self._stage(member) < Stage.REAPED:
            return self._note(member.node, Cause.NODE_LOST, what)
        return Incident(Cause.NODE_LOST, member.node.host, what)

    def _expel(self, member: Member, verdict: Verdict) -> None:
        self.has_news = True
        self.roster.remove(member)
        self._expelled[member.node.id] = verdict
        self._send_away(member.node, verdict)

    def _send_away(self, node: NodeInfo, verdict: Verdict) -> None:
        self._out.append(SendDirective(node.id, Directive(Phase.FINISHED, verdict=verdict)))

    def _can_replace_nodes(self) -> bool:
        head = self._job.head
        has_spare = self.phase is not Phase.GATHERING and bool(self.roster.spares)
        return head.min_nodes < head.max_nodes or has_spare

    # Phases

    def _advance(self) -> None:
        if self.phase is Phase.RUNNING:
            self._consider_growing()
            self._look_for_hangs()
        if self.phase in (Phase.RUNNING, Phase.SWEEPING) and self._root_cause():
            self._enter(Phase.STOPPING)
        if self.phase is Phase.RUNNING and self._slowest_stage() >= Stage.REAPED:
            self._say(self._detective.conclude())
            self._enter(Phase.SWEEPING)
        if self.phase in (Phase.STOPPING, Phase.SWEEPING) and self._slowest_stage() >= Stage.CLEAR:
            self._enter(Phase.CLOSING)
            self._out.append(CloseStore())
        if self.phase is Phase.CLOSING and not self._store_open:
            self._restart_or_finish()
        if self.phase is Phase.GATHERING:
            self._gather()
        elif self.phase is not Phase.FINISHED:
            self._watch_the_ending()
        if self.verdict and not self.roster.members:
            self._out.append(Exit(self.verdict))

    def _gather(self) -> None:
        head, timeouts = self._job.head, self._job.timeouts
        if cause := self._root_cause():
            self._finish(cause)
        elif len(self.roster.members) >= head.min_nodes and head.id in self.roster.members:
            if self.attempt >= 0 or self._last_call_is_over():
                self._start()
        else:
            self._last_call_since = None
            if self._now - self._reminder.since >= timeouts.join:
                what = f"gave up after waiting {timeouts.join:g} s for {self._describe_missing()}"
                self._finish(Incident(Cause.JOIN_TIMEOUT, head.host, what))
            elif self._reminder.due(self._now):
                self._out.append(Say(f"waiting for {self._describe_missing()}"))

    def _describe_missing(self) -> str:
        return f"{self.roster.describe_missing()}, listening on {self._job.listening_on}"

    def _last_call_is_over(self) -> bool:
        if self._last_call_since is None:
            self._last_call_since = self._now
        full = len(self.roster.members) >= self._job.head.max_nodes
        return full or self._now - self._last_call_since >= self._job.timeouts.last_call

    def _start(self) -> None:
        job = self._job
        self.attempt += 1
        self._stop_call = None
        self._last_call_since = None
        self._exit_clock = ExitClock(job.timeouts.exit, self._now)
        addresses = (member.node.head_address for member in self.roster.members.values())
        reached_at = next(filter(None, addresses), None)
        address = job.master_addr or reached_at or "127.0.0.1"
        self.roster.place(
            Placement(
                self.attempt,
                self.restarts,
                job.max_restarts,
                job.run_id,
                address,
                job.store_port,
                head_address=reached_at,
                checking=self._checking,
            )
        )
        self._detective = self._new_detective(job.timeouts)
        self._witnesses = self.roster.placed
        self.history.begin(self.attempt)
        self._store_open = True
        self._out.append(OpenStore())
        self._enter(Phase.RUNNING)

    def _consider_growing(self) -> None:
        placed, spares = self.roster.placed, self.roster.spares
        ending = any(
            member.progress and (member.status.finishing or member.status.stage > Stage.RUNNING)
            for member in placed
        )
        if not spares or len(placed) >= self._job.head.max_nodes or ending:
            self._last_call_since = None
        elif self._last_call_is_over():
            self._note(spares[0].node, Cause.NODE_JOINED, "joined the job")

    def _look_for_hangs(self) -> None:
        due = self._now >= self._next_review or self._detective.survey
        if (
            not due
            or self._root_cause()
            or not (self._someone_is_still or self._detective.has_case)
        ):
            return
        self._next_review = self._now + self._job.timeouts.beat_interval / 2.5
        self._someone_is_still = any(each.standings for each in self._statuses())
        finding = self._detective.review(self.testimonies(), self._now)
        if isinstance(finding, Incident):
            self._incidents[self._job.head.id, finding.rank, finding.cause] = finding
        else:
            self._say(finding)

    def _close_the_case(self) -> Incident | None:
        cause, nodes = self._root_cause(), self.testimonies()
        if cause:
            cause = self._detective.explain(cause, list(self._incidents.values()), nodes, self._now)
        self.history.close(cause, nodes)
        stacks = self.history.attempts[-1].stacks
        if cause and cause.cause is Cause.HANG and stacks:
            self._out.append(
                Say(f"the ranks' last stacks:\n{describe_stacks(stacks, STACKS_SHOWN)}")
            )
        return cause

    def _restart_or_finish(self) -> None:
        cause, budget = self._close_the_case(), self._job.max_restarts
        final = [each for each in self._incidents.values() if each.cause in NO_USE_RESTARTING]
        if self._checking and cause is None and self._job.check is Check.FIRST:
            self._checking = False
            self._regather("starting the script")
        elif cause is None or self._checking:
            self._finish(cause)
        elif final:
            self._finish(final[0] if cause.cause in NO_FAILURES else cause)
        elif cause.cause is Cause.RESTART_REQUESTED:
            self._regather("restarting, as safelaunch-ctl has asked")
        elif cause.cause in MEMBERSHIP_CHANGES and self._can_replace_nodes():
            self._regather(f"restarting with other nodes after {cause}")
        elif self.restarts < budget:
            self.restarts += 1
            self._regather(f"restart {self.restarts} of {budget} after {cause.in_full()}")
        else:
            self._finish(cause)

    def _regather(self, notice: str) -> None:
        self._say(Say(notice))
        self._incidents.clear()
        self._enter(Phase.GATHERING)

    def _finish(self, cause: Incident | None) -> None:
        heeded = any(end.heeded_warning for each in self._statuses() for end in each.ends)
        self.verdict = Verdict(cause, after_warning=heeded and cause is None)
        # Before any node can leave: its next command may be a new job on the same port.
        self._out.append(ReleasePorts())
        self._enter(Phase.FINISHED)
        self._out.append(WriteReport(self.verdict))

    def _enter(self, phase: Phase) -> None:
        assert phase in TRANSITIONS[self.phase], f"{self.phase} -> {phase}"
        self.phase = phase
        self.history.note(phase.value, self._now)
        self._reminder = Reminder(self._now)

    # The ending

    def _watch_the_ending(self) -> None:
        statuses, was_calm = (
            self._statuses(),
            self.phase is Phase.RUNNING and not self._someone_waits,
        )
        all_returned = self._slowest_stage() >= Stage.RETURNED
        hold = max((status.hold for status in statuses), default=Hold.NOTHING)
        self._exit_clock.advance(hold if all_returned and not was_calm else Hold.WORKING, self._now)

        self._someone_waits = any(each.finishing or each.stage >= Stage.REAPED for each in statuses)
        if was_calm:
            self._reminder = Reminder(self._now)
        elif self._reminder.due(self._now):
            self._out.append(Say(f"waiting for {self._describe_awaited()}"))

    def _describe_awaited(self) -> str:
        late = [member for member in self.roster.placed if self._stage(member) < Stage.CLEAR]
        busy = [member for member in late if member.status.unfinished]
        hosts = some_of(dict.fromkeys(member.node.host for member in busy or late))
        if busy:
            ranks = (rank for member in busy for rank in member.status.unfinished)
            return f"{numbered('rank', ranks)} on {hosts} to end"
        return f"{hosts} to clean up" if late else "the store to close"

    # Bookkeeping

    def _note(self, node: NodeInfo, cause: Cause, what: str) -> Incident:
        return self._incidents.setdefault((node.id, None, cause), Incident(cause, node.host, what))

    def _say(self, notice: Say | None) -> None:
        if notice:
            self._out.append(notice)
            self.history.note(notice.text.partition("\n")[0], self._now)

    def testimonies(self) -> list[Testimony]:
        return [member.testimony() for member in self._witnesses]

    def _root_cause(self) -> Incident | None:
        return self._blame(list(self._incidents.values()))

    def _stage(self, member: Member) -> Stage:
        if member.placement is None:
            return Stage.CLEAR
        return member.status.stage if member.progress else Stage.RUNNING

    def _slowest_stage(self) -> Stage:
        return min(map(self._stage, self.roster.placed), default=Stage.CLEAR)

    def _statuses(self) -> list[NodeStatus]:
        return [member.status for member in self.roster.placed if member.progress]

    def _compose_directive(self) -> None:
        statuses = self._statuses()
        everyone_started = len(statuses) == len(self.roster.placed)
        wants_stop = signal.SIGUSR1 in self._signals or self._stop_signal is not None
        if wants_stop and everyone_started and self.phase is not Phase.GATHERING:
            self._stop_call = self._stop_call or stop_agreement.choose_call(
                each.furthest_call for each in statuses
            )
        self._directive = Directive(
            self.phase,
            attempt=self.attempt,
            barrier=min((each.barrier for each in statuses), default=0) if everyone_started else 0,
            finishing=any(each.finishing for each in statuses),
            demands=demands.merge(demand for each in statuses for demand in each.demands),
            overdue=self._exit_clock.overdue,
            dismissals=self._exit_clock.dismissals,
            stop_signal=self._stop_signal,
            kill_now=self._kill_now,
            signals=self._signals,
            wants_stop=wants_stop,
            stop_call=self._stop_call,
            inquiring=self.phase is Phase.RUNNING and self._detective.inquiring,
            survey=self._detective.survey,
            verdict=self.verdict,
        )

    def _broadcast(self) -> None:
        directive = self._directive
        beat_due = self._now - self._sent_at >= self._job.timeouts.heads_interval(
            len(self.roster.members)
        )
        if directive == self._sent and not beat_due:
            return
        self._serial += directive != self._sent
        self._sent, self._sent_at = directive, self._now
        for node_id, member in self.roster.members.items():
            addressed = replace(directive, serial=self._serial, placement=member.placement)
            self._out.append(SendDirective(node_id, addressed))
