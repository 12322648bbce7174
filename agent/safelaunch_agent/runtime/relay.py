"""Copies one stream of one rank to its log file and, with a prefix, to the console."""

import os
import select
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from safelaunch_agent.runtime.console import Screen, write_all

CHUNK = 65536
LONGEST_HELD = LARGEST_PIPE = 2**20
HOLD = 0.1  # how long the start of a line waits for its end


class LogFile:
    """A full disk costs the log, with one warning, and not the job."""

    def __init__(self, path: str, say: Callable[[str], None]) -> None:
        self._path = path
        self._say = say
        self._failed = False
        self._descriptor = open_log(path)

    def write(self, data: bytes) -> None:
        try:
            write_all(self._descriptor, data)
        except OSError as error:
            if not self._failed:
                self._say(f"warning: {self._path} is incomplete: {error.strerror}")
            self._failed = True

    def close(self) -> None:
        os.close(self._descriptor)


def open_log(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_CLOEXEC, 0o666)


class Relay(threading.Thread):
    """A slow reader holds up this thread and then the rank, as it would with no relay."""

    def __init__(
        self,
        log: LogFile,
        screen: Screen,
        prefix: bytes,
        filters: Sequence[bytes],
        filtered: LogFile | None,
    ) -> None:
        super().__init__(daemon=True)
        self._log, self._screen, self._prefix = log, screen, prefix
        self._filters, self._filtered = filters, filtered
        self._unfiltered = b""
        self._source, self.inlet = os.pipe()
        self._finishing = False

    def run(self) -> None:
        held, held_since = b"", 0.0
        for data in self._read():
            self._log.write(data)
            self._copy_matches(data)
            text, now = held + data, time.monotonic()
            end = text.rfind(b"\n") + 1
            if end or not held:
                held_since = now
            elif now - held_since >= HOLD or len(text) > LONGEST_HELD:
                end = len(text)
            self._show(text[:end])
            held = text[end:]
        self._show(held)
        self._copy_matches(b"\n" if self._unfiltered else b"")
        os.close(self._source)
        self._log.close()
        if self._filtered:
            self._filtered.close()

    def _read(self) -> Iterator[bytes]:
        """While the rank is silent it yields empty chunks, so that held text gets out."""
        source = select.poll()
        source.register(self._source, select.POLLIN)
        while not self._finishing:
            if not source.poll(1000 * HOLD):
                yield b""
            elif data := os.read(self._source, CHUNK):
                yield data
            else:
                return
        if source.poll(0):
            yield os.read(self._source, LARGEST_PIPE)

    def finish(self) -> None:
        """Pass on what is in the pipe. A process that was left alive may never close it."""
        self._finishing = True
        self.join()

    def _show(self, text: bytes) -> None:
        if text:
            self._screen.show(self, self._prefix, text)

    def _copy_matches(self, data: bytes) -> None:
        if self._filtered:
            *lines, rest = (self._unfiltered + data).split(b"\n")
            self._unfiltered = rest[-CHUNK:]
            matches = (line for line in lines if any(each in line for each in self._filters))
            self._filtered.write(b"".join(self._prefix + line + b"\n" for line in matches))
