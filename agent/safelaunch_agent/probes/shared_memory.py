"""Finds the files that a failed attempt has left in /dev/shm, where they take the node's memory.

The kernel does not record who has made a file. So one is the attempt's only if we have seen one of
its processes use it, or if its name has such a pid. None is removed: a script may keep one on
purpose, to resume from it.
"""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator

import psutil

from safelaunch_agent.model.messages import LeftFile
from safelaunch_agent.model.shortages import SHARED_MEMORY
from safelaunch_agent.model.wording import printable
from safelaunch_agent.probes import process_tree, procfs

MOST_FILES = 100
MOST_LOOKS = 3  # for each name, since a look reads what every process of the job has mapped


class SharedMemoryWatch:
    def __init__(self) -> None:
        self._before = set(_list())
        self._looks: Counter[str] = Counter()
        self._own: set[str] = set()
        self._makers: set[int] = set()  # the attempt's processes, as far as we have had to look

    def take_unclaimed(self) -> set[str]:
        """The new names that are worth a look. A loader's batches each have their maker's pid."""
        names = set(_list()) - self._before
        self._looks = Counter({name: self._looks[name] for name in names})
        self._own = self._own & names
        unclaimed = (name for name in names if not self._is_own(name))
        due = {name for name in unclaimed if self._looks[name] < MOST_LOOKS}
        self._looks.update(due)
        return due

    def claim(self, names: Collection[str], ranks: Collection[int]) -> None:
        """It may block on `/proc`."""
        pids = {*ranks, *(each.pid for rank in ranks for each in process_tree.below(rank))}
        self._makers = self._makers | pids
        in_use = _inodes_in_use(pids)
        self._own = self._own | {name for name in names if _inodes(name).keys() & in_use}

    def find_left(self, ranks: Collection[int]) -> tuple[LeftFile, ...]:
        """Those that no process uses any more. The largest come first."""
        self._makers = self._makers | set(ranks)
        names = set(_list()) - self._before
        own = {name: _inodes(name) for name in sorted(names) if self._is_own(name)}
        in_use = _inodes_in_use(psutil.pids()) if any(own.values()) else set()
        left = [
            LeftFile(printable(name), sum(sizes.values()))
            for name, sizes in own.items()
            if sizes and not sizes.keys() & in_use and os.path.lexists(f"{SHARED_MEMORY}/{name}")
        ]
        return tuple(sorted(left, key=lambda each: -each.size)[:MOST_FILES])

    def _is_own(self, name: str) -> bool:
        numbers = map(int, re.findall(r"(?<![^\W_])\d+(?![^\W_])", name))
        return name in self._own or not self._makers.isdisjoint(numbers)


def _list() -> list[str]:
    try:
        return os.listdir(SHARED_MEMORY)
    except OSError:
        return []


def _inodes(name: str) -> dict[int, int]:
    """Of a file, or of those in a folder, each with the memory it takes. Only our user's count."""
    top, sizes = f"{SHARED_MEMORY}/{name}", {}
    beneath = (f"{folder}/{file}" for folder, _, files in os.walk(top) for file in files)
    for path in beneath if os.path.isdir(top) and not os.path.islink(top) else [top]:
        with contextlib.suppress(OSError):
            if (status := os.lstat(path)).st_uid == os.getuid():
                sizes[status.st_ino] = status.st_blocks * 512
    return sizes


def _inodes_in_use(pids: Collection[int]) -> set[int]:
    device = os.stat(SHARED_MEMORY).st_dev
    return {inode for pid in pids for inode in _used_by(pid, device)}


def _used_by(pid: int, device: int) -> Iterator[int]:
    """By inode, since a semaphore is mapped under another name than it keeps.

    Another job may have a /dev/shm of its own, with the same inode numbers.
    """
    in_maps = f" {os.major(device):02x}:{os.minor(device):02x} "
    for line in procfs.read(pid, "maps").split("\n"):
        if f" {SHARED_MEMORY}/" in line and in_maps in line:
            yield int(line.split()[4])
    for descriptor in procfs.numbered_entries(pid, "fd"):
        if procfs.target_of(pid, descriptor).startswith(f"{SHARED_MEMORY}/"):
            with contextlib.suppress(OSError):
                if (status := os.stat(f"/proc/{pid}/fd/{descriptor}")).st_dev == device:
                    yield status.st_ino
