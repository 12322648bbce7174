"""Threads that the script does not notice."""

import _thread
import contextlib
import os
import signal
from collections.abc import Callable, Iterator

native_ids: list[int] = []
idents: set[int] = set()


def start_thread(function: Callable[[], None]) -> None:
    """Absent from `threading.enumerate()`, which scripts join, and deaf to the script's signals."""

    def run() -> None:
        native_ids.append(_thread.get_native_id())
        idents.add(_thread.get_ident())
        function()

    with signals_blocked():
        _thread.start_new_thread(run, ())


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A thread started in here inherits the mask, so it never takes a signal from the main one."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def warn(rank: int, text: str) -> None:
    """Past `sys.stderr`, which is the script's."""
    with contextlib.suppress(OSError):
        os.write(2, f"safelaunch: warning: rank {rank}: {text}\n".encode())
