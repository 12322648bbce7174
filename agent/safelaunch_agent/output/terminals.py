"""Gives a rank a terminal of its own, so that it prints as it would on the user's."""

import contextlib
import fcntl
import os
import termios

OUTPUT_FLAGS = 1  # their place in what `tcgetattr` returns
WINDOW_SIZE = bytes(8)


def open_like(terminal: int) -> tuple[int, int]:
    """The end to read from, and the end to write to."""
    source, inlet = os.openpty()
    settings = termios.tcgetattr(inlet)
    settings[OUTPUT_FLAGS] &= ~termios.OPOST  # the user's terminal adds the carriage returns
    termios.tcsetattr(inlet, termios.TCSANOW, settings)
    copy_size(terminal, source)
    return source, inlet


def copy_size(terminal: int, copy: int) -> None:
    with contextlib.suppress(OSError):  # it has hung up
        size = fcntl.ioctl(terminal, termios.TIOCGWINSZ, WINDOW_SIZE)
        fcntl.ioctl(copy, termios.TIOCSWINSZ, size)
