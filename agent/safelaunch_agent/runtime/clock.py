"""A clock that stands still while this process does."""

import time

LONGEST_STEP = 1.0


class AwakeClock:
    """Time that the observer spent frozen counts against nobody. Read it twice a second."""

    def __init__(self) -> None:
        self._last_reading = time.monotonic()
        self._awake = 0.0

    def __call__(self) -> float:
        reading = time.monotonic()
        self._awake += min(reading - self._last_reading, LONGEST_STEP)
        self._last_reading = reading
        return self._awake
