"""Lets the writers of one destination take turns: an agent's threads, and a local cluster's agents.

A pipe keeps a write whole only up to 4 KB. A relay in the local cluster's parent was rejected: if
that were killed, the ranks would meet a broken pipe while they save.
"""

import ctypes
import fcntl
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

NOBODY = 0


class Turns:
    """Forks share it, once each has been given a `new_key`."""

    def __init__(self) -> None:
        # Whose line is unfinished. Only the one whose turn it is may use it.
        self.author = ctypes.c_int64.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_int64)))
        self._threads = threading.RLock()
        self._depth = 0
        self._key: int | None = None

    def new_key(self) -> int:
        """For the next fork. With it the parent can `take_away` a turn that would never end."""
        if self._key is None:
            self._key, unused = os.pipe()  # something to lock, which needs no disk
            os.close(unused)
        else:
            self._key = os.open(f"/proc/self/fd/{self._key}", os.O_RDONLY | os.O_NONBLOCK)
        return self._key

    @contextmanager
    def take(self) -> Iterator[None]:
        with self._threads:
            self._depth += 1
            self._lock_among_forks(fcntl.LOCK_EX)
            try:
                yield
            finally:
                self._lock_among_forks(fcntl.LOCK_UN)
                self._depth -= 1

    def _lock_among_forks(self, operation: int) -> None:
        if self._key is not None and self._depth == 1:
            fcntl.flock(self._key, operation)


def take_away(key: int) -> None:
    fcntl.flock(key, fcntl.LOCK_UN)


at_stdout, at_stderr = Turns(), Turns()
