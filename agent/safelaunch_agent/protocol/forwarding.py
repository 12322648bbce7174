"""Passes a signal to every rank once, though it may come to all agents and by several ways.

Each node counts the signals that it has passed on, and the head hands round the highest count.
"""

from collections.abc import Iterable, Mapping

from safelaunch_agent.protocol.events import Source

SAME_SIGNAL_WITHIN = 2.0


def merge(counts: Iterable[Mapping[int, int]]) -> dict[int, int]:
    merged: dict[int, int] = {}
    for each in counts:
        for number, count in each.items():
            merged[number] = max(count, merged.get(number, 0))
    return merged


class Forwarder:
    def __init__(self) -> None:
        self.counts: dict[int, int] = {}
        self._latest: dict[int, tuple[float, set[Source]]] = {}

    def is_new(self, number: int, source: Source, now: float) -> bool:
        """A second one by the same way is new, however soon it comes."""
        passed_on, sources = self._latest.get(number, (float("-inf"), set()))
        if now - passed_on < SAME_SIGNAL_WITHIN and source not in sources:
            sources.add(source)
            return False
        self.counts = self.counts | {number: self.counts.get(number, 0) + 1}
        self._latest[number] = now, {source}
        return True

    def catch_up(self, counts: Mapping[int, int], now: float) -> list[int]:
        """The signals that other nodes have had and this one has not."""
        missed = [number for number, count in counts.items() if count > self.counts.get(number, 0)]
        for number in missed:
            self.counts = self.counts | {number: counts[number]}
            self._latest[number] = now, {Source.HEAD}
        return missed
