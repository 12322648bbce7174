"""Under `--recover`: the wait before the next attempt, while an outage lasts."""

import math
import signal

from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.protocol.job_state import JobState
from safelaunch_agent.recovery.time_limit import OUTSIDE_WARNING_LASTS


class Pause:
    def __init__(self, state: JobState, may_requeue: bool) -> None:
        self._state = state
        self._may_requeue = may_requeue
        self._cause: Incident | None = None
        self._ends_at = self._warned_at = -math.inf
        self._signals = state.signals

    @property
    def is_on(self) -> bool:
        return self._state.now < self._ends_at and not self._state.verdict

    @property
    def left_to_next_allocation(self) -> Incident | None:
        """The failure, if the time limit is near. A later attempt would never hear the warning."""
        is_warned = self._state.now - self._warned_at < OUTSIDE_WARNING_LASTS
        return self._cause if self.is_on and is_warned and self._may_requeue else None

    def begin(self, seconds: float, cause: Incident) -> None:
        self._ends_at, self._cause = self._state.now + seconds, cause

    def end(self, why: str) -> None:
        if self.is_on:
            self._ends_at = -math.inf
            self._state.say(f"the next attempt starts now, {why}")

    def hear_signals(self) -> None:
        """Those for the ranks. One that stops the job does so in any phase."""
        before, self._signals = self._signals, self._state.signals
        if self._signals.get(signal.SIGUSR1) != before.get(signal.SIGUSR1):
            self._warned_at = self._state.now
        if self._signals != before and not self.left_to_next_allocation:
            self.end("since a signal has come")
