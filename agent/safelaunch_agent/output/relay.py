"""Carries a rank's output to the console and its logs, and remembers how it ended.

Under `-u` each piece of a `print` is a write of its own, so ranks that shared a descriptor would
mix their lines. Here the start of a line waits for its end, though only for a moment, so that
prompts and progress bars still show. A line that is too long to hold keeps the screen instead.
"""

import contextlib
import errno
import fcntl
import math
import os
import select
import subprocess
import termios
import threading
import time
from collections.abc import Sequence

from safelaunch_agent.model.timeouts import IDLE_POLL
from safelaunch_agent.output.console import Screen
from safelaunch_agent.output.log_files import LogFile

HOLD = 0.2
LARGEST_PIPE = LONGEST_HELD = 2**20
BULK = 1024  # no prompt or progress bar grows by as much at once
TAIL = 65536  # torch follows its message with several C++ stacks
USUAL_WRITE = 0.1
OUTPUT_FLAGS = 1  # their place in what `tcgetattr` returns
WINDOW_SIZE = bytes(8)


class Relay(threading.Thread):
    """A slow reader holds up this thread and then the rank, as it would with no relay."""

    def __init__(self, screen: Screen | None, prefix: bytes, logs: Sequence[LogFile]) -> None:
        super().__init__(daemon=True)
        self._screen, self._prefix, self._logs = screen, prefix, logs
        self._terminal = screen.descriptor if screen and screen.is_terminal and not logs else None
        self._source, self.inlet = (
            os.pipe() if self._terminal is None else _open_terminal_like(self._terminal)
        )
        os.set_blocking(self._source, False)
        self._wakeup = os.eventfd(0)
        self._lock = threading.Lock()  # for the source and the next three; never held for a write
        self._unsent, self._tail = bytearray(), bytearray()
        self._ended = False
        self.last_output = self.last_traceback = -math.inf  # by `time.monotonic()`
        self._held = bytearray()
        self._held_until = 0.0
        self._mid_line = False
        self._turn: contextlib.ExitStack | None = None  # while a long line keeps the screen
        self._finishing = self._leaves_writers = False
        self._writing_since = math.inf

    @property
    def is_held_up(self) -> bool:
        return time.monotonic() - self._writing_since > USUAL_WRITE

    def tail(self) -> bytes:
        """The last that has been written, even if a slow reader has not taken it yet."""
        with self._lock:
            if not self._ended:
                self._read()
                os.eventfd_write(self._wakeup, 1)
            return bytes(self._tail)

    def finish(self, leaves_writers: bool) -> None:
        """Passes on what is in the pipe. A process that was left alive may never close it."""
        self._finishing, self._leaves_writers = True, leaves_writers
        self.tail()
        self.join()

    def run(self) -> None:
        is_last = False
        while not is_last:
            self._wait()
            with self._lock:
                is_last = self._finishing
                self._read()
                is_last |= self._ended
                data, self._unsent = bytes(self._unsent), bytearray()
            self._writing_since = time.monotonic()
            for log in self._logs:
                log.write(data)
            # With no log to keep, the rank meets the broken pipe, as it would with no relay.
            if not self._show(data, is_last) and not self._logs:
                is_last, self._leaves_writers = True, False
            self._writing_since = math.inf
        self._end_turn()
        if self._leaves_writers and not self._ended:
            self._hand_over()
        with self._lock:
            self._ended = True
            os.close(self._source)
            os.close(self._wakeup)
        for log in self._logs:
            log.close()

    def _wait(self) -> None:
        events = select.poll()
        for descriptor in (self._source, self._wakeup):
            events.register(descriptor, select.POLLIN)
        timeout = None
        if self._terminal is not None:
            _copy_size(self._terminal, self._source)
            timeout = 1000 * IDLE_POLL
        if self._held or self._turn:
            timeout = 1000 * max(self._held_until - time.monotonic(), 0)
        if self._wakeup in dict(events.poll(timeout)):
            os.eventfd_read(self._wakeup)

    def _read(self) -> None:
        left = LARGEST_PIPE
        while left > 0 and not self._ended:
            try:
                data = os.read(self._source, TAIL)
            except OSError as error:
                self._ended = error.errno != errno.EAGAIN  # a terminal ends with EIO
                return
            self._ended, left = not data, left - len(data)
            if data:
                self.last_output = time.monotonic()
            if b"Traceback (most recent" in data:
                self.last_traceback = self.last_output
            self._unsent += data
            self._tail += data
            del self._tail[:-TAIL]

    def _show(self, data: bytes, is_last: bool) -> bool:
        """False once the reader has gone."""
        if self._screen is None:
            return True
        was_waiting = bool(self._held or self._turn)
        is_pouring = len(data) >= BULK and b"\r" not in data
        overdue = was_waiting and not is_pouring and time.monotonic() >= self._held_until
        self._held += data
        if b"\n" in data:
            end = self._held.rfind(b"\n") + 1
        else:
            if len(self._held) > LONGEST_HELD and not self._turn:
                self._turn = contextlib.ExitStack()
                self._turn.enter_context(self._screen.turns.take())
            # The rest of a line that is out already, such as a typed command's echo, goes at once.
            due = overdue or self._mid_line or self._turn
            end = len(self._held) if due else 0
        if text := bytes(self._held[: None if is_last else end]):
            del self._held[: len(text)]
            self._mid_line = not text.endswith(b"\n")
            if not self._screen.show(self if self._prefix else None, self._prefix, text):
                return False
        if overdue or b"\n" in data:
            self._end_turn()
        if is_pouring or not was_waiting or (text and not self._turn):
            self._held_until = time.monotonic() + HOLD
        return True

    def _end_turn(self) -> None:
        if self._turn:
            self._turn.close()
            self._turn = None

    def _hand_over(self) -> None:
        """Or what `--keep-descendants` leaves would die of SIGPIPE at its next line."""
        outlets = [each.descriptor for each in (*self._logs, self._screen) if each]
        os.set_blocking(self._source, True)
        with contextlib.suppress(OSError):
            subprocess.Popen(
                ["cat"],
                stdin=self._source,
                stdout=outlets[0],
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )


def _open_terminal_like(terminal: int) -> tuple[int, int]:
    """So that a rank prints as it would on the user's. Returns the ends to read and to write."""
    source, inlet = os.openpty()
    settings = termios.tcgetattr(inlet)
    settings[OUTPUT_FLAGS] &= ~termios.OPOST  # the user's terminal adds the carriage returns
    termios.tcsetattr(inlet, termios.TCSANOW, settings)
    _copy_size(terminal, source)
    return source, inlet


def _copy_size(terminal: int, copy: int) -> None:
    with contextlib.suppress(OSError):  # it has hung up
        size = fcntl.ioctl(terminal, termios.TIOCGWINSZ, WINDOW_SIZE)
        fcntl.ioctl(copy, termios.TIOCSWINSZ, size)
