"""What signals have asked of the whole job, whether they came to the head or to its nodes."""

import math
from collections.abc import Collection, Mapping

from safelaunch_agent.head.roster import Roster
from safelaunch_agent.model.events import Signalled
from safelaunch_agent.model.signals import SAME_SIGNAL_WITHIN, SignalsHeard

ONE_SIGNAL_WITHIN = 30.0  # SLURM's reaches all nodes in that time


class JobSignals:
    def __init__(self, stop_signals: Collection[int]) -> None:
        self._heard = SignalsHeard(stop_signals)
        self.stop: int | None = None  # the one that stops the job
        self.kill_now = False  # Ctrl-C has come twice
        self.preemption_grace = 0.0
        self._counted: set[str] = set()  # nodes that have had a stop signal, by id
        self._lately: dict[str, float] = {}  # the latest of them, each with the time
        self._stop_may_come_until = -math.inf

    @property
    def for_ranks(self) -> dict[int, int]:
        """How many of each."""
        return self._heard.counts

    def stop_may_come(self, now: float) -> bool:
        """One node has had a signal that may be for all."""
        return self.stop is None and now < self._stop_may_come_until

    def hear(self, event: Signalled, now: float) -> Signalled | None:
        """One that came to the head. Returns the first that has asked it to stop, if any."""
        self._heard.hear(event, now)
        if stop := self._heard.stop:
            self.stop_job(stop.number, self._heard.interrupted_twice)
        return stop

    def catch_up(self, counts: Mapping[int, int], now: float) -> None:
        self._heard.catch_up(counts, now)

    def stop_job(self, number: int, kill_now: bool = False) -> None:
        self.stop = self.stop or number
        self.kill_now |= kill_now

    def grant(self, preemption_grace: float) -> None:
        self.preemption_grace = preemption_grace

    def count_stop(self, node_id: str, roster: Roster, now: float) -> bool:
        """Counts a node's stop signal. True if that makes most nodes, so it was for the job."""
        if node_id in self._counted:
            return False
        self._counted.add(node_id)
        times = self._lately
        times[node_id], self._stop_may_come_until = now, now + SAME_SIGNAL_WITHIN
        while now - times[oldest := next(iter(times))] > ONE_SIGNAL_WITHIN:
            del times[oldest]
        if 2 * len(times) <= roster.size:  # which spares half of a large job the count
            return False
        return 2 * len(times) > roster.size + len(times.keys() & roster.departed.keys())
