"""The time of a DDP step under both launchers.

A machine's speed drifts by far more than the 1% that is at stake. So both jobs live at once and
take turns, each with all its processes stopped while the other runs.
"""

import contextlib
import struct
import tempfile
import time
from collections.abc import Callable, Iterator

import psutil

from benchmarks.jobs import WORKER, hear, one_node, running

TURNS, TURN = 20, 1.0  # a shorter turn would hold more than its share of heartbeats
AFTER_SIGTERM = {"safelaunch": 143, "torchrun": 1}


@contextlib.contextmanager
def _stopped_job(launcher: str) -> Iterator[Callable[[], tuple[float, int]]]:
    """Gives a function that lets it run for one turn, and returns the time and the steps."""
    with tempfile.NamedTemporaryFile(buffering=0) as counts:
        counts.write(bytes(16))
        command = *one_node(launcher, 2), WORKER, "steps", counts.name
        with running(*command, exit_code=AFTER_SIGTERM[launcher]) as job:
            hear(job, "warm")
            tree = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]

            def steps() -> int:
                counts.seek(0)
                return struct.unpack("Q", counts.read(8))[0]

            def take_turn() -> tuple[float, int]:
                before, began = steps(), time.monotonic()
                for process in tree:
                    process.resume()
                time.sleep(TURN)
                for process in tree:
                    process.suspend()
                return time.monotonic() - began, steps() - before

            take_turn()
            try:
                yield take_turn
            finally:
                for process in tree:
                    process.resume()
                job.terminate()


def milliseconds() -> tuple[float, float]:
    with _stopped_job("safelaunch") as ours, _stopped_job("torchrun") as theirs:
        turns = [(ours(), theirs()) for _ in range(TURNS)]
    first, second = (
        1000 * sum(seconds for seconds, _ in own) / sum(steps for _, steps in own)
        for own in zip(*turns, strict=True)
    )
    return first, second
