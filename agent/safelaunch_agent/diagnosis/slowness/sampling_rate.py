"""Decides when a node's ranks need the full rate of samples: only while their pace is new.

A cause that is worth a note makes a step a tenth longer when it sets in, and steps are timed at no
cost. One that the first rounds have missed still shows in the longer spans, which get enough
samples at the low rate.
"""

from collections.abc import Sequence

from safelaunch_agent.model.slowness import SPANS
from safelaunch_agent.model.time_use import StepTimes

LOW_RATE = SPANS[1]  # times fewer samples
NEW_PACE = 0.05
ROUNDS = 3  # a note takes two, and another node may see the change one round later


class SamplingRate:
    def __init__(self) -> None:
        self._step_seconds = 0.0  # when the pace was last new
        self._rounds_left = ROUNDS

    @property
    def is_low(self) -> bool:
        return self._rounds_left <= 0

    def close_round(self, steps: Sequence[StepTimes]) -> None:
        if not (count := sum(each.count for each in steps)):
            return
        seconds = sum(each.seconds for each in steps) / count
        self._step_seconds = self._step_seconds or seconds
        if abs(seconds - self._step_seconds) > NEW_PACE * self._step_seconds:
            self._step_seconds, self._rounds_left = seconds, ROUNDS
        else:
            self._rounds_left -= 1
