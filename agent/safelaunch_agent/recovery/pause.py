"""The wait before the next attempt, while an outage lasts."""

import math
import signal
from collections.abc import Mapping

from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.recovery.time_limit import OUTSIDE_WARNING_LASTS


class Pause:
    def __init__(self, may_requeue: bool) -> None:
        self._may_requeue = may_requeue
        self._cause: Incident | None = None  # until the next attempt begins
        self._ends_at = self._warned_at = -math.inf
        self._signals: Mapping[int, int] = {}

    def is_on(self, now: float) -> bool:
        return now < self._ends_at

    def left_to_next_allocation(self, now: float) -> Incident | None:
        """The failure, if the time limit is near. A later attempt would never hear the warning."""
        is_warned = now - self._warned_at < OUTSIDE_WARNING_LASTS
        return self._cause if is_warned and self._may_requeue else None

    def begin(self, until: float, cause: Incident) -> None:
        self._ends_at, self._cause = until, cause

    def end(self) -> None:
        self._ends_at, self._cause = -math.inf, None

    def is_ended_by(self, signals: Mapping[int, int], now: float) -> bool:
        """Takes in the counts of those for the ranks. One that stops the job does so anyway."""
        before, self._signals = self._signals, signals
        if signals.get(signal.SIGUSR1) != before.get(signal.SIGUSR1):
            self._warned_at = now
        return signals != before and self.is_on(now) and not self.left_to_next_allocation(now)
