"""A clock that stands still while this process does."""

import time

TICK = 0.25
LONGEST_STEP = 2 * TICK


class AwakeClock:
    """Time that the observer spent frozen counts against nobody. Read it at least once a tick."""

    def __init__(self) -> None:
        self._last_reading = time.monotonic()
        self._awake = 0.0

    def __call__(self) -> float:
        reading = time.monotonic()
        self._awake += min(reading - self._last_reading, LONGEST_STEP)
        self._last_reading = reading
        return self._awake
