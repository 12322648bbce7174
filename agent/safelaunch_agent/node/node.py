"""A node's state machine: it follows the head's directive, and acts alone when it must."""

import signal
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from safelaunch_agent.diagnosis.failures.root_cause import root_cause
from safelaunch_agent.model import events, instructions
from safelaunch_agent.model.events import NodeEvent
from safelaunch_agent.model.history import History
from safelaunch_agent.model.incidents import Cause, Incident, Verdict, stop_request
from safelaunch_agent.model.instructions import NodeInstruction
from safelaunch_agent.model.messages import Directive, NodeInfo, NodeStatus, Placement
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.notices import Reminder, Say
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.model.phases import Phase, Stage
from safelaunch_agent.model.rank_messages import Beat
from safelaunch_agent.model.signals import SignalsHeard
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.model.wording import GIVE_SECRET, NODE_LOST_ADVICE
from safelaunch_agent.node.head_contact import HeadContact, Statuses, shorten
from safelaunch_agent.node.local_ranks import LocalRanks
from safelaunch_agent.node.store_watch import StoreWatch

LONGEST_UNCHECKED = 60.0  # for a spare
WRONG_SECRET = (
    f"the head breaks off every handshake, most likely because the secrets differ; {GIVE_SECRET}"
)


@dataclass(frozen=True)
class _Swept:
    """What is kept of an attempt once the node is clear, for the head's post-mortem."""

    ranks: LocalRanks
    incidents: tuple[Incident, ...]
    found: events.Swept


class Node:
    def __init__(
        self,
        info: NodeInfo,
        head: str | None,
        timeouts: Timeouts,
        stop_signals: Collection[int],
        now: float,
        recovers: bool = False,
    ) -> None:
        """`head` names the head until that says its own name, and is None beside it."""
        self._info = info
        self._timeouts = timeouts
        self._recovers = recovers
        self._out: list[NodeInstruction] = []
        self.head = HeadContact(head, Pace(timeouts).grown_to(info.min_nodes), now)
        self.history = History()
        self._signals = SignalsHeard(stop_signals)
        self._statuses = Statuses(now)
        self._store = StoreWatch(timeouts.heartbeat, self._out.append, self._on_store_lost)
        self._directive = Directive(Phase.GATHERING)
        self._reminder = Reminder(now)
        self._next_check = now  # of a spare
        self._attempt = -1
        self._ranks: LocalRanks | None = None  # until they have been swept
        self._swept: _Swept | None = None  # from then until the next attempt
        self._faults: list[Incident] = []  # of the node, and of none of its ranks
        self._verdict: Verdict | None = None
        self.has_lost_head = False  # so the verdict is its own

    @property
    def restarts(self) -> int:
        return self._directive.placement.restarts if self._directive.placement else 0

    def handle(self, news: Sequence[NodeEvent], now: float) -> list[NodeInstruction]:
        """Takes in all that has happened, and then decides once."""
        if [event for event in news if self._apply(event, now)]:
            if self._ranks:
                self._drive(self._ranks, now)
            self._report(now)
            if self._verdict and not self._ranks:
                self._out.append(instructions.Exit(self._verdict))
        out = self._out.copy()
        self._out.clear()
        return out

    # What it hears

    def _apply(self, event: NodeEvent, now: float) -> bool:
        """Whether it calls for a decision now. A mere heartbeat can wait for the next tick."""
        match event:
            case Directive():
                is_new = replace(event, last_heard=self._directive.last_heard) != self._directive
                self.head.lease.hear(event)  # also after our own verdict, as the ranks may save
                if is_new:
                    self._renew_lease(now)
                self._on_directive(event, now)
                return is_new
            case events.Signalled(number):
                if self._signals.hear(event, now) and self._ranks:
                    self._ranks.notify(number)
            case events.HeadGone():
                self._conclude_alone("the head's agent is gone", now)
            case events.Refused():
                refusal = Incident(Cause.BAD_INPUT, self._info.host, WRONG_SECRET)
                self._verdict = self._verdict or Verdict(refusal)
            case events.Fault(incident):
                self._faults.append(incident)
            case events.Swept():
                self._on_swept(event, now)
            case events.StoreSeen() | events.StoreExited():
                self._store.hear(event, now)
            case events.Tick():
                self._keep_time(now)
            case _:
                if self._ranks:
                    self._ranks.handle(event, now)
                return not (isinstance(event, events.RankSaid) and isinstance(event.report, Beat))
        return True

    def _on_directive(self, directive: Directive, now: float) -> None:
        if self._verdict:
            self.head.hear(directive, now)
        elif directive.verdict:
            self._verdict = directive.verdict
        elif directive.serial >= self._directive.serial:
            self.head.hear(directive, now)
            self._follow(directive, now)

    def _follow(self, directive: Directive, now: float) -> None:
        if directive.phase is not self._directive.phase:
            self._reminder = Reminder(now)
        self._directive = directive
        if self._store.is_open and directive.phase is Phase.CLOSING:
            self._store.close()
        for number in self._signals.catch_up(directive.signals, now):
            if self._ranks:
                self._ranks.notify(number)
        placement = directive.placement
        if placement and placement.attempt > self._attempt:
            assert self._ranks is None, "two attempts would overlap"
            self._attempt, self._swept = placement.attempt, None
            if directive.phase is Phase.RUNNING:
                self._start(placement, now)

    def _start(self, placement: Placement, now: float) -> None:
        first_rank, emit = placement.first_rank, self._out.append
        self._ranks = LocalRanks(self._info, first_rank, self._timeouts, emit, now)
        self.history.begin(placement.attempt)
        if placement.node_rank == 0:
            self._store.open()
        emit(instructions.StartRanks(placement))

    def _on_swept(self, found: events.Swept, now: float) -> None:
        if ranks := self._ranks:
            self._swept = _Swept(ranks, self._incidents, found)
            self._ranks, self._faults = None, []
            status = NodeStatus(
                self._info, clock=now, stacks=ranks.prober.stacks(), ends=ranks.ends
            )
            own = NodeSnapshot(self._info.host, range(0), status, now)
            self.history.close(root_cause(self._incidents), [own])

    def _on_store_lost(self, what: str) -> None:
        if self._ranks and self._directive.phase is Phase.RUNNING:
            self._faults.append(Incident(Cause.STORE_DIED, self._info.host, what))

    def _keep_time(self, now: float) -> None:
        self._watch_head(now)
        self._store.check(now)
        self._renew_lease(now)
        is_due = self._directive.phase is Phase.RUNNING and now >= self._next_check
        if self._is_checked_spare and is_due:
            self._next_check = now + min(2 * self._timeouts.heartbeat, LONGEST_UNCHECKED)
            self._out.append(instructions.CheckSpare())

    @property
    def _is_checked_spare(self) -> bool:
        directive = self._directive
        return self._recovers and directive.attempt >= 0 and not directive.placement

    @property
    def _incidents(self) -> tuple[Incident, ...]:
        if self._ranks:
            return (*self._faults, *self._ranks.incidents)
        return self._swept.incidents if self._swept else ()

    # When the head is silent

    def _watch_head(self, now: float) -> None:
        if self.head.name is None or self._verdict:
            return
        impatient = self._signals.stop is not None
        if self.head.is_lost(now, impatient):
            limit = self.head.pace.silence_limit(impatient)
            self._conclude_alone(f"the head was silent for {limit:g} s", now)
        elif self._recovers or (self._ranks and self._ranks.stage < Stage.REAPED):
            self._reminder = Reminder(now)
        elif self._reminder.due(now):
            if self._directive.phase is Phase.GATHERING:
                awaited = "more nodes to join"
            elif self._directive.placement is None:
                awaited = "a place as a spare"
            else:
                awaited = "the rest of the job to end"
            self._out.append(
                Say(f"{self._info.host} waits for {awaited}; the head is {self.head.name}")
            )

    def _conclude_alone(self, what: str, now: float) -> None:
        """Cut off, a node claims success only if the head had said that every rank succeeded."""
        if self._verdict:
            return
        known, host = list(self._incidents), self._info.host
        if stop := self._signals.stop:
            known.append(stop_request(host, stop.number, stop.by_ctl))
        if not self._directive.succeeded or self._directive.script_follows:
            head = self.head.name or host
            known.append(Incident(Cause.NODE_LOST, head, what, advice=NODE_LOST_ADVICE))
        self._verdict, self.has_lost_head = Verdict(root_cause(known) or self._directive.cut), True
        if self._ranks:  # a dead head's store waits only as long as a stop usually takes
            grace = min(self._directive.preemption_grace, self._ranks.stopping.time_stopping(now))
            self._directive = replace(self._directive, preemption_grace=grace)
        # The head may still hear us, and must not take ranks that we stopped for finished ones.
        # If they had all ended before, the job has lost nothing, and must not be run again.
        if self._ranks and self._ranks.stage < Stage.REAPED:
            self._faults += filter(None, [self._verdict.root_cause])

    def _is_given_up(self, now: float) -> bool:
        """Then the next attempt may start, and no rank of ours must save anything beside it."""
        sent_away = self._verdict is not None and not self.has_lost_head
        is_at_stake = self.head.lease.applies and self.head.name is not None
        return is_at_stake and (sent_away or self.head.is_lost(now))

    def _renew_lease(self, now: float) -> None:
        """Also while none applies, since the guard must know how our clock has run before."""
        head = self.head
        if head.name or self._info.max_nodes > 1:
            length = head.pace.lease if head.lease.applies else None
            self._out.append(instructions.RenewLease(now, head.lease.confirmed, length))

    # What it does

    def _drive(self, ranks: LocalRanks, now: float) -> None:
        if is_given_up := self._is_given_up(now):
            self._watch_head(now)  # not at the next tick: killed ranks would pass for finished ones
        directive, signals = self._directive, self._signals
        kill_now = signals.interrupted_twice or directive.kill_now or is_given_up
        ranks.advance(directive, now)
        stopping = bool(
            directive.phase is Phase.STOPPING
            or signals.stop
            or (self._verdict and self._verdict.root_cause)
            or root_cause([each for each in self._incidents if not each.needs_other_errors])
        )
        if stopping and not ranks.stopping.begun:
            requested = self._stop_signal or directive.stop_signal
            ranks.stopping.begin(requested, directive.is_planned, now)
            ranks.advance(directive, now)
        if stopping and (signals.got_term or directive.stop_signal == signal.SIGTERM):
            ranks.stopping.note_term(now)
        if kill_now:
            ranks.stopping.kill(now)
        # After a success the sweep waits for every node: their ranks may use a server started here.
        if ranks.stage is Stage.REAPED and (stopping or directive.phase is Phase.SWEEPING):
            ranks.sweep(spare_workers=not stopping, kill_now=kill_now)

    @property
    def _stop_signal(self) -> int | None:
        return self._signals.stop.number if self._signals.stop else None

    def _report(self, now: float) -> None:
        ranks = self._swept.ranks if self._swept else self._ranks
        stopping = ranks is not None and ranks.stopping.begun
        status = shorten(self._status(now), self._directive, self.head.pace, stopping, now)
        if due := self._statuses.due(status, self.head.pace, now):
            self._out.append(instructions.SendStatus(due))

    def _status(self, now: float) -> NodeStatus:
        signals = self._signals
        status = NodeStatus(
            self._info,
            attempt=self._attempt,
            stage=Stage.LEAVING if self._verdict else Stage.CLEAR,
            incidents=self._incidents,
            stop_signal=self._stop_signal,
            stopped_by_ctl=bool(signals.stop and signals.stop.by_ctl),
            kill_now=signals.interrupted_twice,
            signals=signals.counts,
            leased=self._ranks is not None and self.head.lease.applies,
            hosts_store=self._store.is_open,
            unfit=self._faults[0] if self._faults and self._is_checked_spare else None,
        )
        if self._ranks:
            return self._ranks.add_to(status, self._directive, now)
        if (swept := self._swept) and not self._verdict:
            return swept.ranks.add_ends_to(status, swept.found, self._directive, now)
        return status
