"""Finds out cheaply whether all of a node's ranks idle, as when all hang alike and none waits."""

from collections.abc import Sequence

from safelaunch_agent.model.rank_state import RankState, living


def choose_to_measure(ranks: Sequence[RankState], after: float, now: float) -> list[RankState]:
    """None while any makes progress, and only one for as long as that one works."""
    alive = living(ranks)
    if any(now - rank.progress.progress_at < after for rank in alive):
        return []
    busy = next((rank for rank in alive if rank.progress.work and rank.progress.work.working), None)
    for rank in alive:
        if busy and rank is not busy:
            rank.progress.assume_work(now)
    return [busy] if busy else alive


def has_idled(rank: RankState, seconds: float, now: float) -> bool:
    progress = rank.progress
    return bool(progress.work) and now - max(progress.progress_at, progress.work_at) >= seconds
