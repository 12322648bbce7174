"""The files into which a relay copies a rank's output."""

import os
from collections.abc import Sequence

from safelaunch_agent.model.notices import Sayer, warning
from safelaunch_agent.output.console import write_all

LONGEST_FILTERED_LINE = 65536


def open_log(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_CLOEXEC, 0o666)


class LogFile:
    """A full disk costs the log, with one warning, and not the job."""

    def __init__(self, path: str, say: Sayer) -> None:
        self._path = path
        self._say = say
        self._failed = False
        self.descriptor = open_log(path)

    def write(self, data: bytes) -> None:
        try:
            write_all(self.descriptor, data)
        except OSError as error:
            if not self._failed:
                self._say(warning(f"{self._path} is incomplete: {error.strerror}"))
            self._failed = True

    def close(self) -> None:
        os.close(self.descriptor)


class FilteredLog(LogFile):
    """Takes only the lines that hold one of the `filters`."""

    def __init__(self, path: str, say: Sayer, prefix: bytes, filters: Sequence[bytes]) -> None:
        super().__init__(path, say)
        self._prefix, self._filters = prefix, filters
        self._unfinished = b""

    def write(self, data: bytes) -> None:
        *lines, rest = (self._unfinished + data).split(b"\n")
        self._unfinished = rest[-LONGEST_FILTERED_LINE:]
        matches = (line for line in lines if any(each in line for each in self._filters))
        super().write(b"".join(self._prefix + line + b"\n" for line in matches))

    def close(self) -> None:
        if self._unfinished:
            self.write(b"\n")
        super().close()
