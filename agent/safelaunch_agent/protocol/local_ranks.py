"""One node's ranks in one attempt: it passes their events on, and sums them up."""

import math
import signal
from collections.abc import Callable

from safelaunch_agent.diagnosis.failures.rank_failure import end_of, failure_of
from safelaunch_agent.diagnosis.ranks import demands
from safelaunch_agent.diagnosis.ranks.probing import Prober
from safelaunch_agent.diagnosis.ranks.recording import record
from safelaunch_agent.model.events import RankEvent, RankSaid, StacksTaken
from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.instructions import NodeInstruction, NotifyRank
from safelaunch_agent.model.messages import Demand, Directive, NodeInfo, RankEnd
from safelaunch_agent.model.outlook import Hold
from safelaunch_agent.model.phases import Stage
from safelaunch_agent.model.rank_messages import Arrived, AsksForStop, ScriptError
from safelaunch_agent.model.rank_progress import RankProgress
from safelaunch_agent.model.rank_state import RankState, living
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.protocol.barrier import Barrier
from safelaunch_agent.protocol.stop_agreement import StopAgreement
from safelaunch_agent.protocol.stopping import Stopping
from safelaunch_agent.protocol.stuck_ranks import StuckRanks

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
        self.barrier = Barrier(ranks, self.stopping, self._stuck, timeouts, emit)
        self.stop_agreement = StopAgreement(ranks, emit)

    # What the node reports

    @property
    def stage(self) -> Stage:
        if not self._alive:
            return Stage.REAPED
        returned = all(rank.status is not None or rank.lingering for rank in self._alive)
        return Stage.RETURNED if returned else Stage.RUNNING

    @property
    def unfinished(self) -> tuple[int, ...]:
        return tuple(rank.rank for rank in self._alive if not rank.waiting)

    @property
    def finishing(self) -> bool:
        return any(rank.waiting or rank.lingering for rank in self._alive)

    @property
    def demands(self) -> tuple[Demand, ...]:
        return demands.merge(
            demand
            for rank in self._alive
            for demand in demands.of_rank(rank.rank, rank.evidence, rank.destroying)
        )

    @property
    def hold(self) -> Hold:
        holds = (rank.outlook.hold for rank in self._alive if rank.lingering)
        return max(holds, default=Hold.NOTHING)

    @property
    def asleep_until(self) -> int:
        """In whole seconds, so that one sleep is news only once."""
        ends = (rank.asleep_until for rank in self._alive if rank.lingering)
        return math.ceil(max(ends, default=0))

    @property
    def cut(self) -> Incident | None:
        return next((rank.cut for rank in self._ranks if rank.cut), None)

    @property
    def incidents(self) -> tuple[Incident, ...]:
        return tuple(self._incidents.values())

    @property
    def warned(self) -> bool:
        return any(rank.warned for rank in self._ranks)

    @property
    def ends(self) -> tuple[RankEnd, ...]:
        return () if self._alive else tuple(map(end_of, self._ranks))

    @property
    def _alive(self) -> list[RankState]:
        return living(self._ranks)

    # What happens to it

    def handle(self, event: RankEvent, now: float) -> None:
        rank = self._ranks[event.local_rank]
        if not rank.alive:
            return
        record(rank, event, self.stopping.begun, now)
        match event:
            case RankSaid(report=AsksForStop()):
                self.stop_agreement.tell(rank)
            case RankSaid(report=Arrived(unwinding=ScriptError())):
                self.barrier.release(rank, now)  # an exception is on its way, so it must not wait
            case StacksTaken():
                self.prober.receive(event, now)
        self._note_incident(rank)

    def notify(self, number: int) -> None:
        """A rank whose script has returned is spared: its handlers go when it finalises."""
        for rank in self._alive:
            if rank.status is None:
                rank.warned |= number == signal.SIGUSR1
                gentle = rank.asks_for_stop and number == signal.SIGUSR1
                self._emit(NotifyRank(rank.local_rank, number, only_if_caught=gentle))

    def advance(self, directive: Directive, now: float) -> None:
        self.prober.advance(directive, directive.finishing or self.finishing, now)
        self.stop_agreement.advance(directive)
        self.stopping.advance(directive, now)
        self.barrier.open(directive, now)
        self._stuck.advance(directive, now)
        self.barrier.check_debts(directive, now)
        for rank in self._ranks:
            # Its peers would have failed by now, so it is no suspect for whatever comes later.
            if not self.stopping.begun and rank.alive and now - rank.left_at > SUSPECT_FOR:
                rank.left_early = None
            self._note_incident(rank)

    def _note_incident(self, rank: RankState) -> None:
        if incident := failure_of(rank):
            self._incidents[rank.rank] = incident
        else:
            self._incidents.pop(rank.rank, None)
