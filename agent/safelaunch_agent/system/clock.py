"""A clock that stands still while this process does, as when SLURM suspends the job."""

import time

LONGEST_STEP = 1.0

_last_reading: float | None = None
_awake = 0.0


def now() -> float:
    """Seconds awake since the first call. Call it twice a second, and from one thread only."""
    global _awake, _last_reading
    reading = time.monotonic()
    _awake += min(reading - (_last_reading or reading), LONGEST_STEP)
    _last_reading = reading
    return _awake
