"""Which files an import has looked at or made, and whether they are still as they were."""

import os
import stat
from collections.abc import Callable, Iterator
from typing import Any

NO_FILES = ("/proc/", "/sys/", "/dev/")

Look = Callable[[str], object]


class Files:
    def __init__(self) -> None:
        self._found: dict[tuple[str, Look], object] = {}
        self._made: dict[str, object] = {}  # as the import has left them

    def note_read(self, path: Any) -> None:
        if (file := _absolute(path)) and file not in self._made:
            self._note(file, _version)

    def note_listed(self, path: Any) -> None:
        if folder := _absolute(path or os.curdir):
            self._note(folder, _names)

    def note_made(self, path: Any) -> None:
        if file := _absolute(path):
            self._made[file] = None

    def note_end(self) -> None:
        self._made = {file: _version(file) for file in self._made}

    def changed(self, is_restart: bool) -> Iterator[str]:
        """After a restart, a rank's own import would also find what ours has made."""
        yield from (file for file, left in self._made.items() if _version(file) != left)
        for (file, look), found in self._found.items():
            is_own_doing = look is _version and file in self._made
            if (is_restart or not is_own_doing) and look(file) != found:
                yield file

    def _note(self, file: str, look: Look) -> None:
        if (file, look) not in self._found:
            self._found[file, look] = look(file)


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


def _names(folder: str) -> object:
    try:
        return set(os.listdir(folder)) - {"__pycache__"}
    except (OSError, ValueError):
        return None
