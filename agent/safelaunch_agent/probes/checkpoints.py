"""Looks for the files that a script saves, to tell a job that gets on from a crash loop."""

import contextlib
import hashlib
import heapq
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

TIME_TO_LOOK = 0.5  # a restart waits for it
LARGEST_READ, MOST_READ = 1 << 20, 64  # in bytes, and in files for one look
# Both are searched for in a file's name with that of its folder.
SAVED = re.compile(r"\.(pth?|safetensors|distcp|bin|pkl|np[yz])$|ckpt|checkpoint", re.IGNORECASE)
NOT_SAVED = re.compile(r"\.(log|out|err|csv|jsonl|ya?ml|toml|py)$|(tfevents|config|args)[^/]*$")
SKIPPED_FOLDERS = re.compile(r"\..*|__pycache__|site-packages|wandb|node_modules")


def places(arguments: Iterable[str]) -> list[str]:
    """The working directory, and whatever the script's arguments may name as a path."""
    values = (each.rpartition("=")[2] for each in arguments)
    paths = (each for each in values if each.startswith(("/", "../")))
    return list(dict.fromkeys([os.curdir, *paths]))


class Checkpoints:
    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = list(paths)
        self._looked_until: int | None = None
        self._newest = 0
        self._contents: set[tuple[str, bytes]] = set()

    def newest(self) -> int:
        """The latest time of change, in ns. A file that is only written again has not changed."""
        files = dict(_find(self._paths))
        since = self._looked_until
        self._looked_until = max([since or 0, *(each.st_mtime_ns for each in files.values())])
        written = {path: each for path, each in files.items() if each.st_mtime_ns > (since or 0)}
        may_read = since is not None and len(written) <= MOST_READ
        # Each is read, so that none passes for new at the next look.
        if [path for path in written if not (may_read and self._is_repeat(path, written[path]))]:
            self._newest = self._looked_until
        return self._newest

    def _is_repeat(self, path: str, status: os.stat_result) -> bool:
        """An empty file is a marker, whose time is all that it has to say."""
        if not 0 < status.st_size <= LARGEST_READ:
            return False
        try:
            content = path, hashlib.sha256(Path(path).read_bytes()).digest()
        except OSError:
            return False
        is_known = content in self._contents
        self._contents.add(content)
        return is_known


def _find(paths: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Folders that have changed lately are searched first."""
    deadline = time.monotonic() + TIME_TO_LOOK
    folders = []
    for path in paths:
        with contextlib.suppress(OSError):
            if os.path.isdir(path):
                folders.append((-time.time_ns(), path))
            elif _is_checkpoint(path):
                yield path, os.stat(path)
    heapq.heapify(folders)
    while folders and time.monotonic() < deadline:
        with contextlib.suppress(OSError), os.scandir(heapq.heappop(folders)[1]) as entries:
            for entry in entries:
                if time.monotonic() > deadline:
                    break
                with contextlib.suppress(OSError):
                    if entry.is_dir() and not SKIPPED_FOLDERS.fullmatch(entry.name):
                        heapq.heappush(folders, (-entry.stat().st_mtime_ns, entry.path))
                    elif _is_checkpoint(entry.path) and entry.is_file():
                        yield entry.path, entry.stat()


def _is_checkpoint(path: str) -> bool:
    name = "/".join(path.split("/")[-2:])
    return bool(SAVED.search(name)) and not NOT_SAVED.search(name)
