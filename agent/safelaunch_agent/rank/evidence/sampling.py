"""Measures for `safelaunch-ctl status` how much of its time this rank waits for the others."""

import time

from safelaunch_agent.model.rank_messages import SAMPLE_SECONDS, Sample
from safelaunch_agent.rank.evidence.meter import Meter

INTERVAL = 0.007  # no round number, which might keep time with the steps


class Sampling:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._began = time.monotonic()
        self._looks = [meter.waiting]
        self._started_before = meter.started

    def look(self) -> Sample | None:
        """None until it has seen enough."""
        self._meter.measure(always_look=True)
        self._looks.append(self._meter.waiting)
        seconds = time.monotonic() - self._began
        if seconds < SAMPLE_SECONDS:
            return None
        started = max(self._meter.started - self._started_before, 0)
        return Sample(sum(self._looks) / len(self._looks), started / seconds)
