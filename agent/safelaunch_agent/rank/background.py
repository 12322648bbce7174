"""Threads that the script does not notice."""

import _thread
import signal
from collections.abc import Callable

native_ids: list[int] = []


def start_thread(function: Callable[[], None]) -> None:
    """Absent from `threading.enumerate()`, which scripts join, and deaf to the script's signals."""

    def run() -> None:
        native_ids.append(_thread.get_native_id())
        function()

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
