"""Decides when a node looks at its ranks. A job that makes progress is never looked at."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from safelaunch_agent.protocol.instructions import (
    Inspect,
    MeasureWork,
    NodeInstruction,
    OrderRank,
    TakeStacks,
)
from safelaunch_agent.protocol.messages import Directive, Survey
from safelaunch_agent.protocol.rank_messages import Evidence, Order
from safelaunch_agent.protocol.rank_state import RankState
from safelaunch_agent.protocol.stacks import Stacks, ThreadStack, fold
from safelaunch_agent.protocol.standings import Standing
from safelaunch_agent.protocol.timeouts import Timeouts

SURVEY_LIMIT = 2.0


class Inquiry:
    def __init__(
        self,
        ranks: Sequence[RankState],
        timeouts: Timeouts,
        emit: Callable[[NodeInstruction], None],
    ) -> None:
        self._ranks = ranks
        self._timeouts = timeouts
        self._emit = emit
        self._next_look: float | None = None
        self.standings: tuple[Standing, ...] = ()
        self._stopping = self._sealed = False
        self._survey: Survey | None = None
        self._awaited: set[int] = set()
        self._deadline = 0.0
        self._taken: dict[int, tuple[ThreadStack, ...]] = {}

    # Standings

    def advance(self, directive: Directive, finishing: bool, now: float) -> None:
        if not self._stopping and directive.survey != self._survey:
            self._survey, self._taken, self._awaited = directive.survey, {}, set()
            if directive.survey:
                self.take_stacks(now, directive.survey.fatal, native=directive.survey.fatal)
        self._awaited = {
            each for each in self._awaited if self._ranks[each].alive and now < self._deadline
        }
        inquiring = directive.inquiring or bool(directive.survey) or self._has_long_wait(now)
        still = self._still_ranks(now) if inquiring or self._timeouts.ends_hangs else []
        self._look(still, inquiring, finishing, now)
        if not self._sealed:
            overdue = [rank for rank in self._ranks if rank.pulse.overdue_section(now)]
            listed = {rank.rank: rank for rank in (*still, *overdue)}
            self.standings = tuple(self._standing(rank, now) for rank in listed.values())
        else:
            self.standings = tuple(map(self._amend, self._ranks, self.standings))

    def seal(self, now: float) -> None:
        """Keep how things stood before our own signals changed them."""
        if not self._sealed:
            self.standings = tuple(self._standing(rank, now) for rank in self._ranks)
            self._sealed = True

    def _amend(self, rank: RankState, sealed: Standing) -> Standing:
        """The news of an exception or a crash may have been on its way to us at the time."""
        late = self._standing(rank, sealed.wait_at)
        if (rank.broken_wait or late.timed_out) and not sealed.waits:
            return late
        return replace(sealed, timed_out=late.timed_out, aborted=late.aborted)

    def _standing(self, rank: RankState, now: float) -> Standing:
        return rank.standing(now, self._timeouts.beat_interval)

    def _has_long_wait(self, now: float) -> bool:
        starts = (rank.pulse.wait_at for rank in self._ranks if rank.alive or rank.exit.returncode)
        return any(each is not None and now - each >= self._timeouts.inquiry for each in starts)

    def _still_ranks(self, now: float) -> list[RankState]:
        missed_a_beat = now - 1.5 * self._timeouts.beat_interval
        return [rank for rank in self._ranks if rank.pulse.progress_at <= missed_a_beat]

    def _look(self, still: list[RankState], inquiring: bool, finishing: bool, now: float) -> None:
        alive = [rank for rank in self._ranks if rank.alive]
        interval = self._timeouts.beat_interval
        if not (inquiring or finishing or self._stopping):
            for rank in alive:
                rank.evidence = Evidence()
        if not (still or finishing):
            self._next_look = None
            for rank in alive:
                rank.pulse.work = None
            return
        if self._next_look is None:  # most endings are over before that
            self._next_look = now if still else now + interval / 2
        if now < self._next_look:
            return
        self._next_look = now + interval
        still = [rank for rank in still if rank.alive]
        for rank in alive if finishing else still if inquiring else ():
            self._emit(OrderRank(rank.local_rank, Order.PROBE))
            if rank.lingering:
                self._emit(Inspect(rank.local_rank))
        if still:
            self._emit(MeasureWork(tuple(rank.local_rank for rank in still)))

    # Stacks

    def take_stacks(self, now: float, fatal: bool, native: bool = False) -> None:
        self._deadline = now + SURVEY_LIMIT
        for rank in self._ranks:
            if rank.alive and rank.pulse.has_speaker and not rank.finalizing:
                self._awaited.add(rank.local_rank)
                # The native frames of a rank that waits are those of the wait.
                self._emit(TakeStacks(rank.local_rank, fatal, native and not rank.evidence.waits))

    def take_last_stacks(self, now: float) -> None:
        self._stopping = True
        if not (self._survey and self._survey.fatal):
            self.take_stacks(now, fatal=True)

    def receive(self, local_rank: int, threads: tuple[ThreadStack, ...]) -> None:
        self._awaited.discard(local_rank)
        if threads:
            self._taken[local_rank] = threads

    @property
    def busy(self) -> bool:
        return bool(self._awaited)

    @property
    def surveyed(self) -> int:
        return self._survey.number if self._survey and not self.busy else 0

    def stacks(self, only_alive: bool = False) -> tuple[Stacks, ...]:
        return fold(
            Stacks((self._ranks[local_rank].rank,), threads)
            for local_rank, threads in self._taken.items()
            if not self.busy and (self._ranks[local_rank].alive or not only_alive)
        )
