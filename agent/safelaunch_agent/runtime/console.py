"""The agent's stdout and stderr, which its notices share with relayed output."""

import contextlib
import json
import os
import queue
import select
import threading
import time

from safelaunch_agent.protocol.wording import printable

MOST_QUEUED_NOTICES = 1000
COLOURS = {"root cause:": "1;31", "error:": "1;31", "warning:": "33", "stopped:": "1"}


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        # A pipe keeps a write whole only up to PIPE_BUF, so cut between lines.
        end = data.rfind(b"\n", 0, select.PIPE_BUF) + 1 or data.find(b"\n") + 1 or len(data)
        try:
            data = data[os.write(descriptor, data[:end]) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def format_notice(text: str) -> bytes:
    lines = map(printable, f"safelaunch: {text}\n".split("\n"))
    first, *rest = lines
    colour = next((code for start, code in COLOURS.items() if text.startswith(start)), None)
    if (
        colour
        and os.isatty(2)
        and not os.environ.get("NO_COLOR")
        and os.environ.get("TERM") != "dumb"
    ):
        first = f"\x1b[{colour}m{first}\x1b[0m"
    return "\n".join([first, *rest]).encode()


def say_now(text: str) -> None:
    """For code that has no event loop to keep turning."""
    with contextlib.suppress(OSError):
        write_all(2, format_notice(text))


class Screen:
    """One destination, on which a line never has two authors."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lock = threading.Lock()
        self._open_line_of: object = None

    def show(self, author: object, prefix: bytes, data: bytes) -> None:
        """May block for as long as the reader likes. What a closed reader misses is dropped."""
        with self._lock, contextlib.suppress(OSError):
            continues = self._open_line_of is author
            parts = [b"\n"] if self._open_line_of is not None and not continues else []
            for line in data.splitlines(keepends=True):
                parts.append(line if continues or line == b"\r" else prefix + line)
                continues = False
            self._open_line_of = None if data.endswith(b"\n") else author
            write_all(self._descriptor, b"".join(parts))


class Console:
    """Notices go through a thread, so that a slow reader never stalls the event loop."""

    def __init__(self, host: str, print_events: bool) -> None:
        self._host = host
        self._print_events = print_events
        self.stderr = Screen(2)
        self.stdout = self.stderr if os.path.sameopenfile(1, 2) else Screen(1)
        self._notices: queue.Queue[bytes] = queue.Queue(MOST_QUEUED_NOTICES)
        threading.Thread(target=self._write_notices, daemon=True).start()

    def say(self, text: str) -> None:
        with contextlib.suppress(queue.Full):
            self._notices.put_nowait(format_notice(text))

    def event(self, name: str, **details: object) -> None:
        if self._print_events:
            record = {"event": name, "time": time.time(), "host": self._host, **details}
            self.say(f"event {json.dumps(record)}")

    def wait_until_written(self) -> None:
        self._notices.join()

    def _write_notices(self) -> None:
        while True:
            self.stderr.show(self, b"", self._notices.get())
            self._notices.task_done()
