"""Finds a slow node by measuring pairs, all at once, so that the time does not grow with the job.

A pair is as fast as its slower node, so a node's figure is the best that it has had. Two rounds
clear the partner of a slow node. More follow only while some node is still in doubt.
"""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

Pair = tuple[int, int]
Round = Mapping[Pair, float]  # in bytes a second

SLOW = 0.85  # of the median
STEADY = 0.95  # a bad link gives the same figure each time, and a busy moment does not
FEWEST_FOR_BLAME, MOST_ROUNDS = 3, 6


def next_pairs(nodes: int, rounds: Sequence[Round]) -> list[Pair]:
    """The slowest with the fastest, and new partners first. None once all is known."""
    figures = _by_node(nodes, rounds)
    unmeasured = any(len(own) < min(2, nodes - 1) for own in figures)
    in_doubt = any(not _is_steady(figures[each]) for each in find_slow(nodes, rounds))
    if not (unmeasured or in_doubt) or len(rounds) >= MOST_ROUNDS:
        return []
    met = {pair for each in rounds for pair in each}
    left = sorted(range(nodes), key=lambda n: (len(figures[n]) >= 2, max(figures[n], default=0)))
    pairs: list[Pair] = []
    while left[1:]:
        node = left.pop(0)
        strangers = (each for each in reversed(left) if _pair(node, each) not in met)
        partner = next(strangers, left[-1]) if rounds else left[0]
        left.remove(partner)
        pairs.append(_pair(node, partner))
    return pairs


def best_figures(nodes: int, rounds: Sequence[Round]) -> list[float]:
    return [max(own, default=0.0) for own in _by_node(nodes, rounds)]


def find_slow(nodes: int, rounds: Sequence[Round]) -> list[int]:
    """Below the others' best, and in most rounds below the pairs that were measured beside it."""
    best = best_figures(nodes, rounds)
    limit = SLOW * statistics.median_high(best)
    suspects = {node for node, figure in enumerate(best) if 0 < figure < limit}
    votes: Counter[int] = Counter()
    for measured in rounds:
        others = [figure for pair, figure in measured.items() if suspects.isdisjoint(pair)]
        if others:
            limit = SLOW * statistics.median_high(others)
            for pair, figure in measured.items():
                votes.update(dict.fromkeys(pair, 1 if figure < limit else -1))
    return sorted(node for node in suspects if votes[node] >= 0)


def _is_steady(figures: Sequence[float]) -> bool:
    return len(figures) >= FEWEST_FOR_BLAME and min(figures) >= STEADY * max(figures)


def _by_node(nodes: int, rounds: Sequence[Round]) -> list[list[float]]:
    figures: list[list[float]] = [[] for _ in range(nodes)]
    for measured in rounds:
        for pair, figure in measured.items():
            for node in pair:
                figures[node].append(figure)
    return figures


def _pair(one: int, other: int) -> Pair:
    return min(one, other), max(one, other)
