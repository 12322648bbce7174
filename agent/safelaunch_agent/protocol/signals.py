"""What a signal means: it stops the job, or it is for the ranks.

One for the ranks reaches each of them once, though it may come to all agents and by several ways.
Each node counts those that it has passed on, and the head hands round the highest count.
"""

from collections.abc import Collection, Iterable, Mapping

from safelaunch_agent.model.events import Signalled, Source
from safelaunch_agent.model.job_spec import FORWARDED_SIGNALS

SAME_SIGNAL_WITHIN = 2.0


def stops_job(event: Signalled, stop_signals: Collection[int]) -> bool:
    if event.source is Source.TIME_LIMIT:
        return False
    return event.source is Source.CTL_STOP or event.number in stop_signals


def is_for_ranks(event: Signalled) -> bool:
    """For one that does not stop the job."""
    return event.number in FORWARDED_SIGNALS or event.source is Source.CTL_SIGNAL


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
