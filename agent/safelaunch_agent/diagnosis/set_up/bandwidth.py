"""Finds a slow node by measuring pairs, all at once, so that the time does not grow with the job.

A pair is as fast as its slower node, so a node's figure is the best that it has had. A survey of
two rounds clears the partner of a slow node. But pairs hold each other up where they share a switch
or a machine. So a suspect is measured again on a quiet network, and so is a pair of the fastest.
"""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

Pair = tuple[int, int]
Round = Mapping[Pair, float]  # in bytes a second

SLOW = 0.85  # of the median
TRIES, TRIES_OF_FASTEST = 4, 2
MOST_ALONE = 4  # more suspects than these are measured at once


def next_pairs(nodes: int, rounds: Sequence[Round]) -> list[Pair]:
    """None once all is known."""
    if (surveyed := _length_of_survey(nodes, rounds)) is None:
        return _survey_pairs(nodes, rounds)
    suspects, fastest = _sort_out(nodes, rounds, surveyed)
    tries = Counter(node for each in rounds[surveyed:] for pair in each for node in pair)
    if pending := sorted((each for each in suspects if tries[each] < TRIES), key=tries.__getitem__):
        return list(map(_pair, pending if pending[MOST_ALONE:] else pending[:1], fastest))
    if suspects and len(_figures_of(_pair(*fastest[:2]), rounds[surveyed:])) < TRIES_OF_FASTEST:
        return [_pair(*fastest[:2])]
    return []


def find_slow(nodes: int, rounds: Sequence[Round]) -> list[int]:
    """Once there are no more pairs to measure."""
    surveyed = _length_of_survey(nodes, rounds) or 0
    (suspects, fastest), best = _sort_out(nodes, rounds, surveyed), best_figures(nodes, rounds)
    if not suspects:
        return []
    lately = statistics.mean(_figures_of(_pair(*fastest[:2]), rounds[surveyed:]))
    return [each for each in suspects if best[each] < SLOW * lately]


def median_of(nodes: int, rounds: Sequence[Round]) -> float:
    return statistics.median_high(best_figures(nodes, rounds[: _length_of_survey(nodes, rounds)]))


def best_figures(nodes: int, rounds: Sequence[Round]) -> list[float]:
    return [max(own, default=0.0) for own in _by_node(nodes, rounds)]


def _length_of_survey(nodes: int, rounds: Sequence[Round]) -> int | None:
    """It ends when each node has had two partners. With an odd number, one sits each round out."""
    for length in range(len(rounds) + 1):
        if all(len(own) >= min(2, nodes - 1) for own in _by_node(nodes, rounds[:length])):
            return length
    return None


def _survey_pairs(nodes: int, rounds: Sequence[Round]) -> list[Pair]:
    """Neighbours at first. Then the slowest with the fastest that it has not met."""
    figures, met = _by_node(nodes, rounds), {pair for each in rounds for pair in each}
    left = sorted(range(nodes), key=lambda n: (len(figures[n]) >= 2, max(figures[n], default=0)))
    pairs: list[Pair] = []
    while left[1:]:
        node = left.pop(0)
        strangers = (each for each in reversed(left) if _pair(node, each) not in met)
        partner = next(strangers, left[-1]) if rounds else left[0]
        left.remove(partner)
        pairs.append(_pair(node, partner))
    return pairs


def _sort_out(nodes: int, rounds: Sequence[Round], surveyed: int) -> tuple[list[int], list[int]]:
    """The suspects; and the nodes that the survey has cleared, the fastest first."""
    limit, best = SLOW * median_of(nodes, rounds), best_figures(nodes, rounds)
    at_first = best_figures(nodes, rounds[:surveyed])
    cleared = (each for each in range(nodes) if at_first[each] >= limit)
    suspects = [each for each in range(nodes) if best[each] < limit]
    return suspects, sorted(cleared, key=lambda each: -at_first[each])


def _figures_of(pair: Pair, rounds: Sequence[Round]) -> list[float]:
    return [each[pair] for each in rounds if pair in each]


def _by_node(nodes: int, rounds: Sequence[Round]) -> list[list[float]]:
    figures: list[list[float]] = [[] for _ in range(nodes)]
    for measured in rounds:
        for pair, figure in measured.items():
            for node in pair:
                figures[node].append(figure)
    return figures


def _pair(one: int, other: int) -> Pair:
    return min(one, other), max(one, other)
