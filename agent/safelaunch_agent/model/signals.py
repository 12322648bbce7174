"""What a signal means: it stops the job, or it is for the ranks.

One for the ranks reaches each of them once, though it may come to all agents and by several ways.
The head and each node count those that they have had, and the head hands round the highest count.
"""

import signal
from collections import Counter
from collections.abc import Collection, Mapping

from safelaunch_agent.model.events import Signalled, Source
from safelaunch_agent.model.job_spec import FORWARDED_SIGNALS

SAME_SIGNAL_WITHIN = 2.0


def stops_job(event: Signalled, stop_signals: Collection[int]) -> bool:
    return event.source is Source.CTL_STOP or event.number in stop_signals


def is_for_ranks(event: Signalled) -> bool:
    """For one that does not stop the job."""
    return event.number in FORWARDED_SIGNALS or event.source is Source.CTL_SIGNAL


class SignalsHeard:
    """Those that one node has had, or the head."""

    def __init__(self, stop_signals: Collection[int]) -> None:
        self._stop_signals = stop_signals
        self.stop: Signalled | None = None  # the first that has asked for one
        self.got_term = False
        self.counts: dict[int, int] = {}  # of those for the ranks
        self._interrupts: Counter[Source] = Counter()
        self._latest: dict[int, tuple[float, set[Source]]] = {}

    @property
    def interrupted_twice(self) -> bool:
        """Only Ctrl-C escalates: SLURM sends SIGTERM twice for one request."""
        return any(count > 1 for count in self._interrupts.values())

    def hear(self, event: Signalled, now: float) -> bool:
        """Whether it is a new one for the ranks."""
        if not stops_job(event, self._stop_signals):
            return is_for_ranks(event) and self._is_new(event.number, event.source, now)
        self.stop = self.stop or event
        self.got_term |= event.number == signal.SIGTERM
        self._interrupts[event.source] += event.number == signal.SIGINT
        return False

    def _is_new(self, number: int, source: Source, now: float) -> bool:
        """A second one by the same way is new, however soon it comes."""
        passed_on, sources = self._latest.get(number, (float("-inf"), set()))
        if now - passed_on < SAME_SIGNAL_WITHIN and source not in sources:
            sources.add(source)
            return False
        self.counts = self.counts | {number: self.counts.get(number, 0) + 1}
        self._latest[number] = now, {source}
        return True

    def catch_up(self, counts: Mapping[int, int], now: float) -> list[int]:
        """The signals that others have had and we have not."""
        missed = [number for number, count in counts.items() if count > self.counts.get(number, 0)]
        for number in missed:
            self.counts = self.counts | {number: counts[number]}
            self._latest[number] = now, {Source.HEAD}
        return missed
