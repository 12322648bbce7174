"""The time between two attempts: a wait while an outage lasts, and what cuts that short."""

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
        self._is_for_outage = False
        self._signals: Mapping[int, int] = {}

    def is_on(self, now: float) -> bool:
        return now < self._ends_at

    def left_to_next_allocation(self, is_limit_near: bool, now: float) -> Incident | None:
        """The failure, if there is no time for another attempt. SIGUSR1 in a pause says so too."""
        is_warned = self._is_for_outage and now - self._warned_at < OUTSIDE_WARNING_LASTS
        return self._cause if (is_limit_near or is_warned) and self._may_requeue else None

    def begin(self, seconds: float, cause: Incident, now: float) -> None:
        self._ends_at, self._cause, self._is_for_outage = now + seconds, cause, seconds > 0

    def end(self) -> None:
        self._ends_at, self._cause = -math.inf, None

    def is_ended_by(self, signals: Mapping[int, int], now: float) -> bool:
        """Takes in the counts of those for the ranks. One that stops the job does so anyway."""
        before, self._signals = self._signals, signals
        if signals.get(signal.SIGUSR1) != before.get(signal.SIGUSR1):
            self._warned_at = now
        is_over = self.left_to_next_allocation(False, now)
        return signals != before and self.is_on(now) and not is_over
