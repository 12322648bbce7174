"""Lets gloo's threads drop their last tensors before the interpreter finalises.

They need the GIL for that, and a thread that asks for it during finalisation is ended in a way
that aborts the process. They outlive `destroy_process_group()` for as long as a DDP model lives.
"""

import contextlib
import io
import os
import time

from safelaunch_agent.model.timeouts import LAST_MOMENT, POLL

LOOK_INTERVAL = 0.002


def wait_for_gloo_threads() -> None:
    """Return once all have slept through a moment in which the GIL was theirs for the taking."""
    deadline = time.monotonic() + LAST_MOMENT
    before = _look()
    if not before:  # none are left, or this torch gives them no name
        time.sleep(POLL if _has_nameless_workers() else 0)
        return
    while time.monotonic() < deadline:
        time.sleep(LOOK_INTERVAL)
        after = _look()
        if after == before and all("(sleeping)" in state for state in after):
            return
        before = after


def _look() -> list[str]:
    return [
        " ".join(line for line in status.splitlines() if "State" in line or "switches" in line)
        for status in _thread_statuses()
        if status.startswith("Name:\tpt_gloo_runloop")
    ]


def _has_nameless_workers() -> bool:
    return any("gloo" in status.partition("\n")[0] for status in _thread_statuses())


def _thread_statuses() -> list[str]:
    statuses = []
    with contextlib.suppress(OSError):  # the script may have used up its descriptors
        for thread in sorted(os.listdir("/proc/self/task")):
            with (
                contextlib.suppress(OSError),
                io.FileIO(f"/proc/self/task/{thread}/status") as file,
            ):
                statuses.append(file.readall().decode(errors="replace"))
    return statuses
