"""The agent's stdout and stderr, which its notices share with relayed output."""

import contextlib
import json
import os
import queue
import select
import threading
import time
from collections.abc import Callable

from safelaunch_agent.model.notices import Level, Say, warning
from safelaunch_agent.model.wording import printable
from safelaunch_agent.output import turns
from safelaunch_agent.system.linux import HOST

MOST_QUEUED_NOTICES = 1000
COLOURS = {
    Level.ROOT_CAUSE: "1;31",
    Level.ERROR: "1;31",
    Level.WARNING: "33",
    Level.SLOW: "33",
    Level.STOPPED: "1",
}


def write_all(descriptor: int, data: bytes) -> None:
    start, view = 0, memoryview(data)
    while start < len(data):
        # A pipe keeps a write whole only up to PIPE_BUF, so cut between lines.
        end = data.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or data.find(b"\n", start) + 1
        try:
            start += os.write(descriptor, view[start : end or None])
        except BlockingIOError:
            select.select([], [descriptor], [])


def format_notice(notice: Say | str) -> bytes:
    first, *rest = map(printable, f"safelaunch: {notice}\n".split("\n"))
    colour = COLOURS.get(notice.level) if isinstance(notice, Say) else None
    if (
        colour
        and os.isatty(2)
        and not os.environ.get("NO_COLOR")
        and os.environ.get("TERM") != "dumb"
    ):
        first = f"\x1b[{colour}m{first}\x1b[0m"
    return "\n".join([first, *rest]).encode()


def say_now(notice: Say | str) -> None:
    """For code that has no event loop to keep turning."""
    with contextlib.suppress(OSError):
        write_all(2, format_notice(notice))


class Screen:
    """One destination. A notice or a prefixed line never shares its line with another author."""

    def __init__(self, descriptor: int, on_loss: Callable[[OSError], None]) -> None:
        self.descriptor = descriptor
        self.is_terminal = os.isatty(descriptor)
        self._on_loss: Callable[[OSError], None] | None = on_loss
        self.turns = turns.at_stdout if descriptor == 1 else turns.at_stderr

    def show(self, author: object, prefix: bytes, data: bytes) -> bool:
        """May block for as long as the reader likes. False if the reader has closed its end."""
        own = hash((author and os.getpid(), id(author)))  # those without one are all the same
        with self.turns.take():
            unfinished = self.turns.author
            continues = unfinished.value == own
            parts = [] if continues or unfinished.value == turns.NOBODY else [b"\n"]
            for line in data.splitlines(keepends=True) if prefix else [data]:
                parts.append(line if continues or line == b"\r" else prefix + line)
                continues = False
            unfinished.value = own  # also if this process is lost before it has written all
            try:
                write_all(self.descriptor, b"".join(parts))
                unfinished.value = turns.NOBODY if data.endswith(b"\n") else own
            except BrokenPipeError:
                return False
            except OSError as error:
                if self._on_loss:
                    self._on_loss(error)
                self._on_loss = None
            return True


class Console:
    """Notices go through a thread, so that a slow reader never stalls the event loop."""

    def __init__(self, print_events: bool) -> None:
        self._print_events = print_events
        self.stderr = Screen(2, self._warn_of_loss)
        self.stdout = self.stderr if os.path.sameopenfile(1, 2) else Screen(1, self._warn_of_loss)
        self._notices: queue.Queue[bytes] = queue.Queue(MOST_QUEUED_NOTICES)
        threading.Thread(target=self._write_notices, daemon=True).start()

    def say(self, notice: Say | str) -> None:
        with contextlib.suppress(queue.Full):
            self._notices.put_nowait(format_notice(notice))

    def event(self, name: str, **details: object) -> None:
        if self._print_events:
            record = {"event": name, "time": time.time(), "host": HOST, **details}
            self.say(f"event {json.dumps(record)}")

    def wait_until_written(self) -> None:
        self._notices.join()

    def _warn_of_loss(self, error: OSError) -> None:
        self.say(warning(f"the output of {HOST} is incomplete: {error.strerror}"))

    def _write_notices(self) -> None:
        while True:
            self.stderr.show(self, b"", self._notices.get())
            self._notices.task_done()
