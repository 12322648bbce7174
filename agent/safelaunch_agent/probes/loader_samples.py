"""Asks a rank's loader workers for samples. `rank/timing/loader_workers.py` answers."""

import contextlib
import os
import random
from pathlib import Path

import msgspec

from safelaunch_agent.model.stacks import Frame

LONGEST_PAUSE = 255  # milliseconds, which a byte must hold


def ask(requests_file: str, count: int, seconds: float) -> None:
    """One worker would spread them over about that time. Nothing happens if there is none."""
    longest = max(min(round(2000 * seconds / count), LONGEST_PAUSE), 1)
    with contextlib.suppress(OSError):
        requests = os.open(requests_file, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(requests, bytes(random.randint(1, longest) for _ in range(count)))
        finally:
            os.close(requests)


def collect(samples_file: str) -> list[tuple[Frame, ...]]:
    """Those since the last call."""
    samples, path = [], Path(samples_file)
    with contextlib.suppress(OSError):
        lines = path.read_bytes().splitlines()
        path.unlink()
        for line in lines:
            with contextlib.suppress(msgspec.DecodeError):  # it is being written
                samples.append(msgspec.json.decode(line, type=tuple[Frame, ...]))
    return samples
