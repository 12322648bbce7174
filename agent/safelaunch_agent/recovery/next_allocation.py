"""Decides which nodes a requeued job asks for, so that it never waits for ones that cannot come."""

import bisect
from collections.abc import Callable, Collection

from safelaunch_agent.model.slurm_states import NodesWanted


def choose(
    wanted: NodesWanted,
    allocated: Collection[str],
    bad: Collection[str],
    least: int,
    can_serve: Callable[[NodesWanted], bool],
) -> NodesWanted | None:
    """As many as can be had without the `bad` ones; None if that is fewer than the `least`."""
    named = tuple(each for each in wanted.named if each not in bad)
    excluded = tuple(dict.fromkeys([*wanted.excluded, *bad]))
    # No other node stands in for one that the user has named: it may hold the data.
    unnamed = max(wanted.count - len(wanted.named), 0)
    most = min(wanted.count, len(named) + unnamed)
    # The job's own good nodes need no question, even if SLURM has them drained for a while.
    proven = len(set(allocated).difference(bad))

    def is_too_many(count: int) -> bool:
        return count > proven and not can_serve(NodesWanted(count, named, excluded))

    counts = range(min(least, wanted.count), most + 1)
    if counts and is_too_many(most):
        counts = counts[: bisect.bisect_left(counts[:-1], True, key=is_too_many)]
    return NodesWanted(counts[-1], named, excluded) if counts else None
