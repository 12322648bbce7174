"""Finds the files that a failed attempt has left in /dev/shm, where they take the node's memory.

None is removed. Nothing proves whose a file is once its maker is dead, and a script may keep one on
purpose, to resume from it.
"""

import contextlib
import os
import re
from collections.abc import Iterator

import psutil

from safelaunch_agent.model.messages import LeftFile
from safelaunch_agent.model.wording import printable
from safelaunch_agent.probes import procfs

FOLDER = "/dev/shm"
MOST_FILES = 100


class SharedMemoryWatch:
    def __init__(self) -> None:
        self._before = set(_list())

    def find_left(self) -> tuple[LeftFile, ...]:
        """Ours by their owner, new, and in use by no process. The largest come first."""
        names = set(_list()) - self._before
        new = {name: _inodes(name) for name in sorted(names) if not _is_on_its_way(name)}
        in_use = _inodes_in_use() if any(new.values()) else set()
        left = [
            LeftFile(printable(name), sum(sizes.values()))
            for name, sizes in new.items()
            if sizes and not sizes.keys() & in_use and os.path.lexists(f"{FOLDER}/{name}")
        ]
        return tuple(sorted(left, key=lambda each: -each.size)[:MOST_FILES])


def _list() -> list[str]:
    try:
        return os.listdir(FOLDER)
    except OSError:
        return []


def _is_on_its_way(name: str) -> bool:
    """A batch of another job's loader, which no process has open between worker and reader.

    torch puts the maker's pid in the name, and this job's own processes are gone by now.
    """
    made_by = re.match(r"torch_(\d+)_", name)
    return bool(made_by and procfs.state(int(made_by[1])))


def _inodes(name: str) -> dict[int, int]:
    """Of a file, or of those in a folder, each with its size. Only our own user's count."""
    top, sizes = f"{FOLDER}/{name}", {}
    beneath = (f"{folder}/{file}" for folder, _, files in os.walk(top) for file in files)
    for path in beneath if os.path.isdir(top) and not os.path.islink(top) else [top]:
        with contextlib.suppress(OSError):
            if (status := os.lstat(path)).st_uid == os.getuid():
                sizes[status.st_ino] = status.st_size
    return sizes


def _inodes_in_use() -> set[int]:
    device = os.stat(FOLDER).st_dev
    return {inode for pid in psutil.pids() for inode in _used_by(pid, device)}


def _used_by(pid: int, device: int) -> Iterator[int]:
    """By inode, since a semaphore is mapped under another name than it keeps.

    Another job may have a /dev/shm of its own, with the same inode numbers.
    """
    in_maps = f" {os.major(device):02x}:{os.minor(device):02x} "
    for line in procfs.read(pid, "maps").split("\n"):
        if f" {FOLDER}/" in line and in_maps in line:
            yield int(line.split()[4])
    for descriptor in procfs.numbered_entries(pid, "fd"):
        if procfs.target_of(pid, descriptor).startswith(f"{FOLDER}/"):
            with contextlib.suppress(OSError):
                if (status := os.stat(f"/proc/{pid}/fd/{descriptor}")).st_dev == device:
                    yield status.st_ino
