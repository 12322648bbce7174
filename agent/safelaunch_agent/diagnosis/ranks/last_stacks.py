"""Keeps the stacks of ranks that stand still, since SLURM's TERM may end them before we can ask."""

from dataclasses import dataclass

from safelaunch_agent.model.rank_state import RankState
from safelaunch_agent.model.stacks import ThreadStack

RENEW_AFTER = 30.0


@dataclass(frozen=True)
class Kept:
    threads: tuple[ThreadStack, ...]
    taken_at: float
    was_working: bool


class LastStacks:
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
