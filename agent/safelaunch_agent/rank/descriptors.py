"""Descriptors of ours in a process whose script may close any, and use their numbers again."""

import fcntl
import os
import resource

# Past the range that `os.closerange` is mostly given, and far from the script's next `open`.
PREFERRED = 1024
ROOM = 16


class OwnDescriptor:
    def __init__(self, opened: int, lowest: int | None = None) -> None:
        """Takes `opened` over, and moves it out of the script's way."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        try:
            lowest = lowest or max(min(PREFERRED, limit - ROOM), 3)
            self.number = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, lowest)
        finally:
            os.close(opened)
        self._identity = identity(self.number)

    @property
    def is_intact(self) -> bool:
        return identity(self.number) == self._identity


def identity(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino
