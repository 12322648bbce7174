"""Keeps the lines of different ranks from mixing, with no relay between rank and terminal.

Under `-u` each piece of a `print` is a write of its own. Here the unfinished end of a line is held
back until its newline comes, or for a moment, so that prompts and progress bars still show.
Python's own line buffering was rejected: it splits `print("a\\nb")` and hides `print(end=".")`.
"""

import contextlib
import io
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from safelaunch_agent.rank import background, os_hooks

HOLD = 0.1
LONGEST_HELD = 65536
WOULD_LOSE_HELD_TEXT = ("_exit", "execv", "execve", "dup2")
PATIENCE = 1.0


class _Gate:
    """Stands in for the methods of an unbuffered file, so `sys.stdout` stays the same object."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._lock = threading.RLock()  # a signal handler may print in the middle of a print
        self._held = b""
        self.held_since: float | None = None
        vars(file).update(write=self.write, flush=self.flush)

    def write(self, data: bytes) -> int:
        data = bytes(memoryview(data))
        with self._lock:
            text, self._held = self._held + data, b""
            end = len(text) if len(text) > LONGEST_HELD else text.rfind(b"\n") + 1
            self._held = text[end:]
            if end or not self._held:
                self.held_since = None
            if self._held and self.held_since is None:
                self.held_since = time.monotonic()
            self._send(text[:end])
        return len(data)

    def flush(self) -> None:
        with self._lock:
            text, self._held, self.held_since = self._held, b"", None
            self._send(text)

    def flush_unless_blocked(self) -> None:
        """A watchdog's `os._exit()` must not wait for a reader that has stalled."""
        if self._held and self._lock.acquire(timeout=PATIENCE):
            try:
                if select.select([], [self._file], [], PATIENCE)[1]:
                    self.flush()
            finally:
                self._lock.release()

    def _send(self, text: bytes) -> None:
        while text:
            # A pipe keeps a write whole only up to PIPE_BUF, so cut between lines.
            end = text.rfind(b"\n", 0, select.PIPE_BUF) + 1 or text.find(b"\n") + 1 or len(text)
            written = io.FileIO.write(self._file, text[:end])
            if written is None:
                select.select([], [self._file], [])
            text = text[written or 0 :]

    def remove(self) -> None:
        vars(self._file).pop("write", None)
        vars(self._file).pop("flush", None)


_gates: list[_Gate] = []


def install() -> None:
    files = (getattr(stream, "buffer", None) for stream in (sys.stdout, sys.stderr))
    _gates.extend(_Gate(file) for file in files if isinstance(file, io.FileIO))
    if _gates:
        os.register_at_fork(after_in_child=_remove_gates)
        background.start_thread(_flush_stale_text)
        for name in WOULD_LOSE_HELD_TEXT:
            os_hooks.wrap(name, _flush_and_call)


def _flush_and_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for gate in list(_gates or ()):  # it is None in a destructor that runs very late
        with contextlib.suppress(OSError, ValueError):
            gate.flush_unless_blocked()
    return function(*args, **kwargs)


def uninstall() -> None:
    for gate in _remove_gates():
        with contextlib.suppress(OSError, ValueError):
            gate.flush()


def _remove_gates() -> list[_Gate]:
    removed = _gates.copy()
    _gates.clear()
    for gate in removed:
        gate.remove()
    return removed


def _flush_stale_text() -> None:
    """Not the heartbeat thread's job: a slow reader blocks this one."""
    while _gates:
        for gate in _gates.copy():
            since = gate.held_since
            if since is not None and time.monotonic() - since >= HOLD:
                with contextlib.suppress(OSError, ValueError):
                    gate.flush()
        time.sleep(HOLD)
