"""Decides when a node looks at its ranks. A job that makes progress is never looked at."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from safelaunch_agent.diagnosis.ranks.snapshot import snapshot_of
from safelaunch_agent.model.events import StacksTaken
from safelaunch_agent.model.instructions import (
    Inspect,
    MeasureWork,
    NodeInstruction,
    OrderRank,
    TakeStacks,
)
from safelaunch_agent.model.messages import Directive, StackRequest
from safelaunch_agent.model.rank_messages import Order
from safelaunch_agent.model.rank_snapshot import RankSnapshot
from safelaunch_agent.model.rank_state import RankState, living
from safelaunch_agent.model.stacks import Stacks, ThreadStack, fold
from safelaunch_agent.model.timeouts import TIME_FOR_STACKS, Timeouts

# A wait that has timed out ends some seconds before we hear of the error, and of who was late.
MEASURE_AFTER_WAIT = 10.0
RENEW_AFTER = 30.0


class Prober:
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
        self.still_ranks: tuple[RankSnapshot, ...] = ()
        self._stopping = self._sealed = self._was_probing = False
        self._probed_at = float("-inf")
        self._stack_request: StackRequest | None = None
        self._awaited: set[int] = set()
        self._deadline = 0.0
        self._quick_will_do = False
        self._taken: dict[int, tuple[ThreadStack, ...]] = {}
        self._last_stacks = LastStacks()

    # Snapshots

    def advance(self, directive: Directive, finishing: bool, now: float) -> None:
        if not self._stopping and directive.stack_request != self._stack_request:
            self._stack_request, self._taken, self._awaited = directive.stack_request, {}, set()
            if directive.stack_request:
                self.take_stacks(now, directive.stack_request.fatal, deep=True)
        self._awaited = {
            each for each in self._awaited if self._ranks[each].alive and now < self._deadline
        }
        probing = directive.probing or bool(directive.stack_request) or self._has_long_wait(now)
        self._was_probing, after = probing, self._timeouts.probe_after
        idle = [rank for rank in living(self._ranks) if _has_idled(rank, after, now)]
        self._probed_at = now if probing else self._probed_at
        closely = now - self._probed_at < MEASURE_AFTER_WAIT or self._timeouts.ends_hangs
        all_idle = len(idle) == len(living(self._ranks))
        still = self._find_still(now) if closely or all_idle else []
        watched = still if closely else _choose_to_measure(self._ranks, after, now)
        self._look(watched, probing, finishing, now)
        for rank in idle:
            if _can_answer(rank) and not self._stopping and self._last_stacks.ask(rank, now):
                self._emit(TakeStacks(rank.local_rank, quick=True))
        if not self._sealed:
            overdue = [rank for rank in self._ranks if rank.progress.overdue_section(now)]
            listed = {rank.rank: rank for rank in (*still, *overdue)}
            self.still_ranks = tuple(self._snapshot(rank, now) for rank in listed.values())
        else:
            self.still_ranks = tuple(map(self._amend, self._ranks, self.still_ranks))

    def seal(self, now: float) -> None:
        """Keep how things stood before our own signals changed them."""
        if not self._sealed:
            self.still_ranks = tuple(self._snapshot(rank, now) for rank in self._ranks)
            self._sealed = True

    def _amend(self, rank: RankState, sealed: RankSnapshot) -> RankSnapshot:
        """The news of an exception or a crash may have been on its way to us at the time."""
        late = self._snapshot(rank, sealed.wait_at)
        if (rank.waits.broken or late.timed_out) and not sealed.waits:
            return late
        return replace(sealed, timed_out=late.timed_out, aborted=late.aborted)

    def _snapshot(self, rank: RankState, now: float) -> RankSnapshot:
        return snapshot_of(rank, now, self._timeouts.beat_interval)

    def _has_long_wait(self, now: float) -> bool:
        starts = (
            rank.progress.wait_at for rank in self._ranks if rank.alive or rank.exit.returncode
        )
        return any(each is not None and now - each >= self._timeouts.probe_after for each in starts)

    def _find_still(self, now: float) -> list[RankState]:
        missed_a_beat = now - self._timeouts.missed_beat
        return [rank for rank in self._ranks if rank.progress.progress_at <= missed_a_beat]

    def _look(self, still: list[RankState], probing: bool, finishing: bool, now: float) -> None:
        alive = [rank for rank in self._ranks if rank.alive]
        interval = self._timeouts.beat_interval
        if not (probing or finishing or self._stopping):
            for rank in alive:
                rank.waits.forget()
        if not (still or finishing):
            self._next_look = None
            for rank in alive:
                rank.progress.forget_work()
            return
        if self._next_look is None:  # most endings are over before that
            self._next_look = now if still else now + interval / 2
        if now < self._next_look:
            return
        self._next_look = now + interval
        still = [rank for rank in still if rank.alive]
        for rank in alive if finishing else still if probing else ():
            self._emit(OrderRank(rank.local_rank, Order.PROBE))
            if rank.lingering:
                self._emit(Inspect(rank.local_rank))
        if still:
            self._emit(MeasureWork(tuple(rank.local_rank for rank in still)))

    # Stacks

    def take_stacks(self, now: float, fatal: bool, deep: bool = False, quick: bool = False) -> None:
        self._deadline, self._quick_will_do = now + TIME_FOR_STACKS, quick
        for rank in filter(_can_answer, self._ranks):
            self._awaited.add(rank.local_rank)
            # Neither its children nor its native frames say anything of a rank that waits.
            deeply = deep and not rank.waits.latest.is_held
            self._emit(TakeStacks(rank.local_rank, fatal, deeply, quick))

    def take_last_stacks(self, now: float, quick: bool) -> None:
        self._stopping = True
        if not (self._stack_request and self._stack_request.fatal):
            self.take_stacks(now, fatal=True, deep=not quick and self._was_probing, quick=quick)

    def receive(self, taken: StacksTaken, now: float) -> None:
        local_rank, threads = taken.local_rank, taken.threads
        # A quick look, which lacks the children, may come while we wait for a deep one.
        is_answer = self._quick_will_do or not taken.quick
        if is_answer:
            self._awaited.discard(local_rank)
        if threads:
            threads = self._last_stacks.keep(self._ranks[local_rank], threads, now)
            is_best = is_answer or local_rank in self._awaited  # the deep look may come too late
            if is_best and (self._stack_request or self._stopping):
                self._taken[local_rank] = threads

    def threads_of(self, rank: RankState) -> tuple[ThreadStack, ...]:
        return self._taken.get(rank.local_rank, ())

    def awaits(self, rank: RankState) -> bool:
        return rank.local_rank in self._awaited

    @property
    def busy(self) -> bool:
        return bool(self._awaited)

    @property
    def stacks_taken(self) -> int:
        return self._stack_request.number if self._stack_request and not self.busy else 0

    def stacks(self, only_alive: bool = False) -> tuple[Stacks, ...]:
        # A rank that has ended in any other way may well have moved on first.
        struck = (rank for rank in self._ranks if rank.exit.returncode == -signal.SIGTERM)
        known = {rank.local_rank: self._last_stacks.of(rank) for rank in struck} | self._taken
        return fold(
            Stacks((self._ranks[local_rank].rank,), threads)
            for local_rank, threads in known.items()
            if threads and not self.busy and (self._ranks[local_rank].alive or not only_alive)
        )


def _can_answer(rank: RankState) -> bool:
    return rank.alive and rank.progress.has_speaker and not rank.finalizing


def _choose_to_measure(ranks: Sequence[RankState], after: float, now: float) -> list[RankState]:
    """To learn cheaply whether all idle: none while any gets on, and one while that works."""
    alive = living(ranks)
    if any(now - rank.progress.progress_at < after for rank in alive):
        return []
    busy = next((rank for rank in alive if rank.progress.work and rank.progress.work.working), None)
    for rank in alive:
        if busy and rank is not busy:
            rank.progress.assume_work(now)
    return [busy] if busy else alive


def _has_idled(rank: RankState, seconds: float, now: float) -> bool:
    progress = rank.progress
    return bool(progress.work) and now - max(progress.progress_at, progress.work_at) >= seconds


@dataclass(frozen=True)
class Kept:
    threads: tuple[ThreadStack, ...]
    taken_at: float
    was_working: bool


class LastStacks:
    """Those of ranks that stand still, since SLURM's TERM may end them before we can ask."""

    def __init__(self) -> None:
        self._kept: dict[int, Kept] = {}
        self._asked_at: dict[int, float] = {}

    def ask(self, rank: RankState, now: float) -> bool:
        """Whether to take those of an idle rank now."""
        asked_at = self._asked_at.get(rank.local_rank, float("-inf"))
        moved_at = max(rank.progress.progress_at, rank.progress.work_at)
        if asked_at >= moved_at and now - asked_at < RENEW_AFTER:
            return False
        self._asked_at[rank.local_rank] = now
        return True

    def keep(
        self, rank: RankState, threads: tuple[ThreadStack, ...], now: float
    ) -> tuple[ThreadStack, ...]:
        """A quick look leaves children out, so theirs stand for as long as the rank does."""
        earlier = self.of(rank)
        if earlier[:1] == threads[:1] and not any(each.in_child for each in threads):
            threads += tuple(each for each in earlier if each.in_child)
        work = rank.progress.work
        self._kept[rank.local_rank] = Kept(threads, now, bool(work and work.working))
        return threads

    def of(self, rank: RankState) -> tuple[ThreadStack, ...]:
        """Nothing if the rank has moved on since."""
        kept, progress = self._kept.get(rank.local_rank), rank.progress
        if kept is None or progress.progress_at > kept.taken_at:
            return ()
        return kept.threads if kept.was_working or progress.work_at <= kept.taken_at else ()
