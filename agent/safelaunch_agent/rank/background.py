"""Threads that the script does not notice."""

import _thread
import contextlib
import os
import signal
import threading
from collections.abc import Callable

native_ids: list[int] = []
idents: set[int] = set()
main_ident = 0  # kept, since gevent changes what `threading` says of it


def start_over() -> None:
    """A fork has none of its parent's threads."""
    global main_ident
    main_ident = threading.main_thread().ident or 0
    native_ids.clear()
    idents.clear()


def start_thread(function: Callable[[], None]) -> None:
    """Absent from `threading.enumerate()`, which scripts join, and deaf to the script's signals."""

    def run() -> None:
        native_ids.append(_thread.get_native_id())
        idents.add(_thread.get_ident())
        function()

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # it is inherited
    try:
        _thread.start_new_thread(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def warn(rank: int, text: str) -> None:
    """Past `sys.stderr`, which is the script's."""
    with contextlib.suppress(OSError):
        os.write(2, f"safelaunch: warning: rank {rank}: {text}\n".encode())
