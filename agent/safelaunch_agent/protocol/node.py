"""An agent's state machine: it follows the head's directive, and acts alone when it must."""

import math
import signal
from collections import Counter
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from safelaunch_agent.diagnosis.failures.root_cause import root_cause
from safelaunch_agent.model.events import (
    Fault,
    HeadGone,
    NodeEvent,
    RankSaid,
    Refused,
    Signalled,
    Source,
    StoreExited,
    StoreSeen,
    Swept,
    Tick,
)
from safelaunch_agent.model.history import History
from safelaunch_agent.model.incidents import Cause, Incident, Verdict, stop_request
from safelaunch_agent.model.instructions import (
    CheckSpare,
    Exit,
    NodeInstruction,
    RenewLease,
    SendStatus,
    StartRanks,
    Sweep,
)
from safelaunch_agent.model.lease import AgentsLease
from safelaunch_agent.model.messages import Directive, NodeInfo, NodeStatus
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.notices import Say
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.model.phases import Phase, Stage
from safelaunch_agent.model.rank_messages import Beat
from safelaunch_agent.model.reminder import Reminder
from safelaunch_agent.model.timeouts import TIME_TO_KILL, Timeouts
from safelaunch_agent.model.wording import GIVE_SECRET, NODE_LOST_ADVICE
from safelaunch_agent.protocol import signals
from safelaunch_agent.protocol.local_ranks import LocalRanks
from safelaunch_agent.protocol.statuses import Statuses, shorten
from safelaunch_agent.protocol.store_watch import StoreWatch

LONGEST_UNCHECKED = 60.0  # for a spare
WRONG_SECRET = (
    f"the head breaks off every handshake, most likely because the secrets differ; {GIVE_SECRET}"
)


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
        """`head` names the head until that says its own name, and is None on the head itself."""
        self._recovers = recovers and head is not None
        self._info = info
        self._head = head
        self._timeouts = timeouts
        self._pace = Pace(timeouts).grown_to(info.min_nodes)
        self._stop_signals = stop_signals
        self._out: list[NodeInstruction] = []
        self._directive = Directive(Phase.GATHERING)
        self._heard = now
        self._lease = AgentsLease(now)
        self._reminder = Reminder(now)
        self._attempt = -1
        self._ranks: LocalRanks | None = None  # None once the attempt has been swept
        self._swept: LocalRanks | None = None  # then they are here, for the head's post-mortem
        self._last_sweep = Swept()
        self.history = History()
        self._faults: list[Incident] = []
        self._past_incidents: tuple[Incident, ...] = ()
        self._sweep: Sweep | None = None
        self._stop_signal: int | None = None
        self._stopped_by_ctl = False
        self._got_term = False
        self._interrupts: Counter[Source] = Counter()
        self._forwarder = signals.Forwarder()
        self._verdict: Verdict | None = None
        self.has_lost_head = False
        self._store = StoreWatch(timeouts.heartbeat, self._out.append, self._on_store_lost)
        self._next_check = now
        self._statuses = Statuses(now)

    def silence(self, now: float) -> float:
        """The head's."""
        return now - self._heard

    def time_until_leases_end(self, now: float) -> float:
        """Under a head that is dead, or that is cut off from etcd and so has its ranks killed."""
        longest = self._pace.interval + self._pace.lease + 3 * TIME_TO_KILL
        return max(longest - self.silence(now), 0.0) if longest < math.inf else 0.0

    @property
    def restarts(self) -> int:
        return self._directive.placement.restarts if self._directive.placement else 0

    def handle(self, events: Sequence[NodeEvent], now: float) -> list[NodeInstruction]:
        """Takes in all that has happened, and then decides once."""
        news = [event for event in events if self._apply(event, now)]
        if news:
            if self._ranks:
                self._drive(self._ranks, now)
            self._report(now)
            if self._verdict and not self._ranks:
                self._out.append(Exit(self._verdict))
        out = self._out.copy()
        self._out.clear()
        return out

    def _apply(self, event: NodeEvent, now: float) -> bool:
        """Whether it calls for a decision now. A mere heartbeat can wait for the next tick."""
        match event:
            case Directive():
                repeated = replace(event, last_heard=self._directive.last_heard) == self._directive
                self._lease.hear(event)  # also after a verdict of our own, as the ranks may save
                if not repeated:
                    self._renew_lease(now)
                self._on_directive(event, now)
                return not repeated
            case Signalled(number, source) if signals.stops_job(event, self._stop_signals):
                if self._stop_signal is None:
                    self._stop_signal, self._stopped_by_ctl = number, event.by_ctl
                self._got_term |= number == signal.SIGTERM
                # Only Ctrl-C escalates: SLURM sends SIGTERM twice for one request.
                self._interrupts[source] += number == signal.SIGINT
            case Signalled(number, source):
                is_new = signals.is_for_ranks(event) and self._forwarder.is_new(number, source, now)
                if is_new and self._ranks:
                    self._ranks.notify(number)
            case HeadGone():
                self._conclude_alone("the head's agent is gone", now)
            case Refused():
                self._verdict = self._verdict or Verdict(
                    Incident(Cause.BAD_INPUT, self._info.host, WRONG_SECRET)
                )
            case Fault(incident):
                self._faults.append(incident)
            case Swept():
                self._last_sweep = event
                self._past_incidents = self._incidents()
                self._swept, self._ranks = self._ranks, None
                self._keep_history(now)
                self._faults = []
            case StoreSeen() | StoreExited():
                self._store.hear(event, now)
            case Tick():
                self._watch_head(now)
                self._store.check(now)
                self._renew_lease(now)
                if self._is_spare and now >= self._next_check:
                    self._next_check = now + min(2 * self._timeouts.heartbeat, LONGEST_UNCHECKED)
                    self._out.append(CheckSpare())
            case _:
                if self._ranks:
                    self._ranks.handle(event, now)
                return not (isinstance(event, RankSaid) and isinstance(event.report, Beat))
        return True

    def _on_directive(self, directive: Directive, now: float) -> None:
        if self._verdict:
            self._heard = now
            return
        if directive.verdict:
            self._verdict = directive.verdict
            return
        if directive.serial < self._directive.serial:
            return
        if directive.phase is not self._directive.phase:
            self._reminder = Reminder(now)
        self._pace = self._pace.grown_to(directive.pace_for)
        self._head = self._head and (directive.head or self._head)
        self._directive, self._heard = directive, now
        if self._store.is_open and directive.phase is Phase.CLOSING:
            self._store.close()
        for number in self._forwarder.catch_up(directive.signals, now):
            if self._ranks:
                self._ranks.notify(number)
        placement = directive.placement
        if placement and placement.attempt > self._attempt:
            assert self._ranks is None, "two attempts would overlap"
            self._attempt, self._past_incidents, self._sweep = placement.attempt, (), None
            self._swept = None
            if directive.phase is Phase.RUNNING:
                first_rank = placement.first_rank
                self._ranks = LocalRanks(
                    self._info, first_rank, self._timeouts, self._out.append, now
                )
                self.history.begin(placement.attempt)
                if self._recovers and placement.node_rank == 0:
                    self._store.open()
                self._out.append(StartRanks(placement))

    @property
    def _is_spare(self) -> bool:
        directive = self._directive
        return self._recovers and directive.phase is Phase.RUNNING and not directive.placement

    def _on_store_lost(self, what: str) -> None:
        if self._directive.phase is Phase.RUNNING:
            self._faults.append(Incident(Cause.STORE_DIED, self._info.host, what))

    def _watch_head(self, now: float) -> None:
        if self._head is None or self._verdict:
            return
        impatient = self._stop_signal is not None
        if self._has_lost_touch(now, impatient):
            limit = self._pace.silence_limit(impatient)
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
                Say(f"{self._info.host} waits for {awaited}; the head is {self._head}")
            )

    def _conclude_alone(self, what: str, now: float) -> None:
        """Cut off, a node claims success only if the head had said that every rank succeeded."""
        if self._verdict:
            return
        known = list(self._incidents())
        if self._stop_signal:
            known.append(stop_request(self._info.host, self._stop_signal, self._stopped_by_ctl))
        if self._directive.phase is not Phase.SWEEPING or self._directive.script_follows:
            head = self._head or self._info.host
            known.append(Incident(Cause.NODE_LOST, head, what, advice=NODE_LOST_ADVICE))
        self._verdict, self.has_lost_head = Verdict(root_cause(known) or self._directive.cut), True
        if self._ranks:  # a dead head's store waits only as long as a stop usually takes
            grace = min(self._directive.preemption_grace, self._ranks.stopping.time_stopping(now))
            self._directive = replace(self._directive, preemption_grace=grace)
        # The head may still hear us, and must not take ranks that we stopped for finished ones.
        # If they had all ended before, the job has lost nothing, and must not be run again.
        if self._ranks and self._ranks.stage < Stage.REAPED:
            self._faults += filter(None, [self._verdict.root_cause])

    def _drive(self, ranks: LocalRanks, now: float) -> None:
        if is_given_up := self._is_given_up(now):
            self._watch_head(now)  # not at the next tick: killed ranks would pass for finished ones
        directive = self._directive
        kill_now = self._interrupted_twice or directive.kill_now or is_given_up
        ranks.advance(directive, now)
        stopping = bool(
            directive.phase is Phase.STOPPING
            or self._stop_signal
            or (self._verdict and self._verdict.root_cause)
            or root_cause(self._incidents())
        )
        if stopping and not ranks.stopping.begun:
            ranks.stopping.begin(self._stop_signal or directive.stop_signal, now)
            ranks.advance(directive, now)
        if stopping and (self._got_term or directive.stop_signal == signal.SIGTERM):
            ranks.stopping.note_term(now)
        if kill_now:
            ranks.stopping.kill(now)
        # After a success the sweep waits for every node: their ranks may use a server started here.
        if ranks.stage is Stage.REAPED and (stopping or directive.phase is Phase.SWEEPING):
            sweep = Sweep(
                spare_workers=not stopping, kill_now=kill_now or ranks.stopping.had_to_kill
            )
            if sweep != self._sweep:
                self._sweep = sweep
                self._out.append(sweep)

    def _is_given_up(self, now: float) -> bool:
        """Then the next attempt may start, and no rank of ours must save anything beside it."""
        sent_away = self._verdict is not None and not self.has_lost_head
        is_at_stake = self._lease.applies and self._head is not None
        return is_at_stake and (sent_away or self._has_lost_touch(now, impatient=False))

    def _has_lost_touch(self, now: float, impatient: bool) -> bool:
        pace = self._pace
        return pace.is_lost(self.silence(now), impatient) or self._lease.is_over(pace.lease, now)

    def _renew_lease(self, now: float) -> None:
        """Also while none applies, since the guard must know how our clock has run before."""
        if self._head or self._info.max_nodes > 1:
            length = self._pace.lease if self._lease.applies else None
            self._out.append(RenewLease(now, self._lease.confirmed, length))

    @property
    def _interrupted_twice(self) -> bool:
        return any(count > 1 for count in self._interrupts.values())

    def _keep_history(self, now: float) -> None:
        if self._swept:
            stacks, ends = self._swept.prober.stacks(), self._swept.ends
            status = NodeStatus(self._info, clock=now, stacks=stacks, ends=ends)
            own = NodeSnapshot(self._info.host, range(0), status, now)
            self.history.close(root_cause(self._past_incidents), [own])

    def _incidents(self) -> tuple[Incident, ...]:
        return (*self._faults, *self._ranks.incidents) if self._ranks else self._past_incidents

    def _report(self, now: float) -> None:
        ranks = self._ranks or self._swept
        stopping = ranks is not None and ranks.stopping.begun
        status = shorten(self._status(now), self._directive, self._pace, stopping, now)
        if due := self._statuses.due(status, self._pace, now):
            self._out.append(SendStatus(due))

    def _status(self, now: float) -> NodeStatus:
        status = NodeStatus(
            self._info,
            attempt=self._attempt,
            stage=Stage.LEAVING if self._verdict else Stage.CLEAR,
            incidents=self._incidents(),
            stop_signal=self._stop_signal,
            stopped_by_ctl=self._stopped_by_ctl,
            kill_now=self._interrupted_twice,
            signals=self._forwarder.counts,
            hosts_store=self._store.is_open,
            unfit=self._faults[0] if self._faults and self._is_spare else None,
        )
        if ranks := self._ranks:
            status = replace(
                status,
                stage=ranks.stage,
                unfinished=ranks.unfinished,
                finishing=ranks.finishing,
                demands=ranks.demands,
                hold=ranks.hold,
                asleep_until=ranks.asleep_until,
                leased=self._lease.applies,
            )
        if (ranks := self._ranks or self._swept) and (self._ranks or not self._verdict):
            prober = ranks.prober
            status = replace(
                status,
                barrier=ranks.barrier.reached,
                cleared=ranks.barrier.cleared(now) if self._directive.finishing else 0,
                still_ranks=prober.still_ranks,
                stacks_taken=prober.stacks_taken,
                stacks=prober.stacks(),
                ends=() if self._ranks else ranks.ends,
                gpus=() if self._ranks else self._last_sweep.gpus,
                left_in_shm=() if self._ranks else self._last_sweep.left_in_shm,
                cut=ranks.cut,
                warned=ranks.warned,
                furthest_call=ranks.stop_agreement.furthest_call,
            )
        return status
