"""Looks for the files that a script saves, to tell a job that gets on from a crash loop."""

import contextlib
import heapq
import os
import re
import time
from collections.abc import Iterable

TIME_TO_LOOK = 0.5  # a restart waits for it
SAVED = re.compile(
    r"\.(pt|pth|ckpt|safetensors|distcp|bin|pkl|npz|npy)$"
    r"|ckpt|checkpoint|snapshot|state|resum|latest|step|epoch|progress",
    re.IGNORECASE,
)
NOT_SAVED = re.compile(r"\.(log|out|err|csv|jsonl|pyc?)$|tfevents")
SKIPPED_FOLDERS = re.compile(r"\..*|__pycache__|site-packages|wandb|node_modules")


def places(arguments: Iterable[str]) -> list[str]:
    """The working directory, and whatever the script's arguments may name as a path."""
    values = (each.rpartition("=")[2] for each in arguments)
    paths = (each for each in values if each.startswith(("/", "../")))
    return list(dict.fromkeys([os.curdir, *paths]))


def newest(paths: Iterable[str]) -> int:
    """The latest time of change, in ns. Folders that have changed lately are searched first."""
    deadline, latest = time.monotonic() + TIME_TO_LOOK, 0
    folders = []
    for path in paths:
        with contextlib.suppress(OSError):
            if os.path.isdir(path):
                folders.append((-time.time_ns(), path))
            elif _is_checkpoint(os.path.basename(path)):
                latest = max(latest, os.stat(path).st_mtime_ns)
    heapq.heapify(folders)
    while folders and time.monotonic() < deadline:
        with contextlib.suppress(OSError), os.scandir(heapq.heappop(folders)[1]) as entries:
            for entry in entries:
                if time.monotonic() > deadline:
                    break
                with contextlib.suppress(OSError):
                    if entry.is_dir() and not SKIPPED_FOLDERS.fullmatch(entry.name):
                        heapq.heappush(folders, (-entry.stat().st_mtime_ns, entry.path))
                    elif _is_checkpoint(entry.name) and entry.is_file():
                        latest = max(latest, entry.stat().st_mtime_ns)
    return latest


def _is_checkpoint(name: str) -> bool:
    return bool(SAVED.search(name)) and not NOT_SAVED.search(name)
