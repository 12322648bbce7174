"""One node's ranks in one attempt: it passes their events on, and sums them up."""

import math
import signal
from collections.abc import Callable
from itertools import chain

from msgspec.structs import replace

from safelaunch_agent.diagnosis.failures.rank_failure import end_of, failure_of
from safelaunch_agent.diagnosis.ranks import demands
from safelaunch_agent.diagnosis.ranks.probing import Prober
from safelaunch_agent.model.events import RankEvent, RankSaid, SaveSeen, StacksTaken, Swept
from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.instructions import NodeInstruction, NotifyRank, Sweep
from safelaunch_agent.model.messages import Directive, NodeInfo, NodeStatus, RankEnd
from safelaunch_agent.model.outlook import Hold
from safelaunch_agent.model.phases import Stage
from safelaunch_agent.model.rank_messages import Arrived, AsksForStop, ScriptError
from safelaunch_agent.model.rank_progress import RankProgress
from safelaunch_agent.model.rank_state import RankState, living
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.node.barrier import Barrier
from safelaunch_agent.node.stop_agreement import StopAgreement
from safelaunch_agent.node.stopping import Stopping
from safelaunch_agent.node.stuck_ranks import StuckRanks

SUSPECT_FOR = 60.0


class LocalRanks:
    def __init__(
        self,
        node: NodeInfo,
        first_rank: int,
        timeouts: Timeouts,
        emit: Callable[[NodeInstruction], None],
        now: float,
    ) -> None:
        self._emit = emit
        self._ranks = ranks = [
            RankState(i, first_rank + i, node.host, RankProgress(now), {"started": now})
            for i in range(node.ranks)
        ]
        self._incidents: dict[int, Incident] = {}  # in the order in which the ranks failed
        self.prober = Prober(ranks, timeouts, emit)
        self.stopping = Stopping(ranks, self.prober, timeouts, emit)
        self._stuck = StuckRanks(ranks, self.stopping, timeouts, emit)
        self._barrier = Barrier(ranks, self.stopping, self._stuck, timeouts, emit)
        self._stop_agreement = StopAgreement(ranks, emit)
        self._sweep: Sweep | None = None

    # What the node reports

    @property
    def stage(self) -> Stage:
        if not self._alive:
            return Stage.REAPED
        returned = all(rank.status is not None or rank.lingering for rank in self._alive)
        return Stage.RETURNED if returned else Stage.RUNNING

    @property
    def incidents(self) -> tuple[Incident, ...]:
        return tuple(self._incidents.values())

    @property
    def ends(self) -> tuple[RankEnd, ...]:
        return () if self._alive else tuple(map(end_of, self._ranks))

    def add_to(self, status: NodeStatus, directive: Directive, now: float) -> NodeStatus:
        alive = self._alive
        lingering = [rank for rank in alive if rank.lingering]
        wanted = (
            demands.of_rank(rank.rank, rank.waits.latest, rank.barrier.destroying) for rank in alive
        )
        return replace(
            self._add_evidence_to(status, directive, now),
            stage=self.stage,
            unfinished=tuple(rank.rank for rank in alive if not rank.barrier.waiting),
            finishing=self._finishing,
            saving=self.stopping.saving,
            demands=demands.merge(chain.from_iterable(wanted)),
            hold=max((rank.outlook.hold for rank in lingering), default=Hold.NOTHING),
            # In whole seconds, so that one sleep is news only once.
            asleep_until=math.ceil(max((rank.asleep_until for rank in lingering), default=0)),
        )

    def add_ends_to(
        self, status: NodeStatus, swept: Swept, directive: Directive, now: float
    ) -> NodeStatus:
        status = self._add_evidence_to(status, directive, now)
        return replace(
            status,
            ends=self.ends,
            gpus=swept.gpus,
            left_in_shm=swept.left_in_shm,
            shortages=swept.shortages,
        )

    def _add_evidence_to(self, status: NodeStatus, directive: Directive, now: float) -> NodeStatus:
        return replace(
            status,
            barrier=self._barrier.reached,
            cleared=self._barrier.cleared(now) if directive.asks_who_lags else 0,
            asks_who_lags=self._barrier.asks_who_lags(now),
            still_ranks=self.prober.still_ranks,
            stacks_taken=self.prober.stacks_taken,
            stacks=self.prober.stacks(),
            cut=next((rank.treatment.cut for rank in self._ranks if rank.treatment.cut), None),
            warned=any(rank.stop_calls.warned for rank in self._ranks),
            heeds_warning=self._stop_agreement.heeds_warning,
            furthest_call=self._stop_agreement.furthest_call,
        )

    @property
    def _finishing(self) -> bool:
        return any(rank.barrier.waiting or rank.lingering for rank in self._alive)

    @property
    def _alive(self) -> list[RankState]:
        return living(self._ranks)

    # What happens to it

    def handle(self, event: RankEvent, now: float) -> None:
        rank = self._ranks[event.local_rank]
        if not rank.alive:
            return
        rank.record(event, self.stopping.begun, now)
        match event:
            case RankSaid(report=AsksForStop()):
                self._stop_agreement.tell(rank)
            case RankSaid(report=Arrived(unwinding=ScriptError())):
                self._barrier.release(rank, now)  # an exception is on its way, so it must not wait
            case StacksTaken():
                self.prober.receive(event, now)
            case SaveSeen():
                self.stopping.hear(event, now)
        self._note_incident(rank)

    def notify(self, number: int) -> None:
        """A rank whose script has returned is spared: its handlers go when it finalises."""
        for rank in self._alive:
            if rank.status is None:
                if number == signal.SIGUSR1:
                    rank.stop_calls.note_warning()
                gentle = rank.stop_calls.asks and number == signal.SIGUSR1
                self._emit(NotifyRank(rank.local_rank, number, only_if_caught=gentle))

    def advance(self, directive: Directive, now: float) -> None:
        self.prober.advance(directive, directive.finishing or self._finishing, now)
        self._stop_agreement.advance(directive, self.stopping.begun, now)
        self.stopping.advance(directive, now)
        self._barrier.open(directive, now)
        self._stuck.advance(directive, now)
        self._barrier.check_debts(directive, now)
        for rank in self._ranks:
            # Its peers would have failed by now, so it is no suspect for whatever comes later.
            is_past = rank.departure and now - rank.departure.at > SUSPECT_FOR
            if is_past and rank.alive and not self.stopping.begun:
                rank.excuse_departure()
            self._note_incident(rank)

    def sweep(self, spare_workers: bool, kill_now: bool) -> None:
        sweep = Sweep(spare_workers, kill_now or self.stopping.had_to_kill)
        if sweep != self._sweep:
            self._sweep = sweep
            self._emit(sweep)

    def _note_incident(self, rank: RankState) -> None:
        if incident := failure_of(rank):
            self._incidents[rank.rank] = incident
        else:
            self._incidents.pop(rank.rank, None)
