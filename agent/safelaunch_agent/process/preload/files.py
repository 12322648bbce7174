"""Which files an import has read or made, and whether they are still as they were."""

import os
import stat
from collections.abc import Iterator
from typing import Any

NO_FILES = ("/proc/", "/sys/", "/dev/")


class Files:
    def __init__(self) -> None:
        self._found: dict[str, object] = {}
        self._made: dict[str, object] = {}  # as the import has left them

    def note_read(self, path: Any) -> None:
        if (file := _absolute(path)) and file not in self._made:
            self._found.setdefault(file, _version(file))

    def note_made(self, path: Any) -> None:
        if file := _absolute(path):
            self._made[file] = None

    def note_end(self) -> None:
        self._made = {file: _version(file) for file in self._made}

    def changed(self, is_restart: bool) -> Iterator[str]:
        """After a restart, a rank's own import would also find what ours has made."""
        yield from (file for file, left in self._made.items() if _version(file) != left)
        for file, found in self._found.items():
            if (is_restart or file not in self._made) and _version(file) != found:
                yield file


def _absolute(path: Any) -> str | None:
    try:
        file = os.path.abspath(os.fsdecode(path))
    except (TypeError, OSError):  # a descriptor; or the working folder is gone
        return None
    return None if file.startswith(NO_FILES) and not file.startswith("/dev/shm/") else file


def _version(file: str) -> object:
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    if stat.S_ISREG(status.st_mode):
        return status.st_ino, status.st_size, status.st_ctime_ns
    return stat.S_IFMT(status.st_mode)
