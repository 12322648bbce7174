"""Looks for a script's checkpoints: whether any has changed, is being written, or is incomplete."""

import contextlib
import hashlib
import heapq
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from safelaunch_agent.model.checkpoints import SET_ASIDE, CheckpointsSeen, Torn
from safelaunch_agent.probes import checkpoint_formats, procfs

LARGEST_READ, MOST_READ = 1 << 20, 64  # in bytes, and in files for one look
STILL_WRITTEN = 10.0  # an open file that has not changed for longer is only kept open
# Both are searched for in a file's name with that of its folder, unless its suffix says enough.
SAVED = re.compile(r"ckpt|checkpoint|\.(pth?|safetensors)\.", re.IGNORECASE)
NOT_SAVED = re.compile(
    r"\.(out|err|csv|jsonl|ya?ml|toml|py|lock)$|(tfevents|config|args)[^/]*$"
    r"|(\b|_)(logs?|stdout|stderr)(\b|[_\d])"
)
SKIPPED_FOLDERS = re.compile(r"\..*|__pycache__|site-packages|wandb|node_modules")


def places(arguments: Iterable[str]) -> list[str]:
    """The working directory, and whatever the script's arguments may name as a path."""
    values = (each.rpartition("=")[2] for each in arguments)
    paths = (each for each in values if each.startswith(("/", "../")))
    return list(dict.fromkeys([os.curdir, *paths]))


def is_checkpoint(path: str, is_in_named_folder: bool = False) -> bool:
    """In the folder that the user has named, all but logs and settings are."""
    if path.endswith((*checkpoint_formats.TENSORS, checkpoint_formats.SHARD)):
        return True
    name = "/".join(path.split("/")[-2:])
    return bool(is_in_named_folder or SAVED.search(name)) and not NOT_SAVED.search(name)


def being_written(pids: Iterable[int], named_folder: str | None) -> tuple[str, ...]:
    folder, found = named_folder and os.path.join(os.path.realpath(named_folder), ""), []
    for pid in pids:
        for number in procfs.numbered_entries(pid, "fd"):
            path = procfs.target_of(pid, number)
            if number > 2 and path.startswith(folder or "/") and is_checkpoint(path, bool(folder)):
                found += [path] * _is_written(pid, number)
    return tuple(dict.fromkeys(found))


def _is_written(pid: int, descriptor: int) -> bool:
    flags = int(procfs.fields(pid, "fdinfo", descriptor).get("flags", "0"), 8)
    with contextlib.suppress(OSError):
        if flags & os.O_ACCMODE != os.O_RDONLY and not flags & os.O_APPEND:
            status = os.stat(f"/proc/{pid}/fd/{descriptor}")
            return stat.S_ISREG(status.st_mode) and time.time() - status.st_mtime < STILL_WRITTEN
    return False


def set_aside(path: str) -> Path:
    """Into a hidden folder beside it, and under a name with another ending."""
    torn = Path(path)
    (folder := torn.with_name(SET_ASIDE)).mkdir(exist_ok=True)
    return torn.rename(folder / f"{torn.name}.{time.time_ns()}")


class Checkpoints:
    def __init__(
        self, paths: Sequence[str], are_named: bool, since: int, is_elastic: bool = False
    ) -> None:
        """What is older than `since`, in ns by the wall clock, was not saved by this job."""
        self._is_elastic = is_elastic
        self._paths = paths
        self._are_named = are_named
        self._since = self._looked_until = self._newest = since
        self._contents: set[tuple[str, bytes]] = set()

    def look(self, seconds: float) -> CheckpointsSeen:
        """It searches for that long, and takes at most half as long again for what it has found."""
        deadline = time.monotonic() + seconds
        files = dict(self._find(deadline))
        is_partial = time.monotonic() > deadline
        self._note_changes(files)
        checkpoints = {
            path: max(files[each].st_mtime_ns for each in own)
            for path, own in checkpoint_formats.group(files, self._paths).items()
        }
        torn = dict(self._find_torn(checkpoints, time.monotonic() + seconds / 2))
        others = (path for path in checkpoints if not checkpoint_formats.is_pointer(path))
        whole = max((checkpoints[path] for path in others if path not in torn), default=None)
        return CheckpointsSeen(
            self._newest - self._since,
            max((whole or 0) - self._since, 0),
            None if whole is None else time.time() - whole / 1e9,
            tuple(torn.values()),
            is_partial,
        )

    def _note_changes(self, files: dict[str, os.stat_result]) -> None:
        """A file that is only written again has not changed."""
        written = {path: e for path, e in files.items() if e.st_mtime_ns > self._looked_until}
        self._looked_until = max([self._looked_until, *(e.st_mtime_ns for e in written.values())])
        may_read = len(written) <= MOST_READ
        # Each is read, so that none passes for new at the next look.
        if [path for path in written if not (may_read and self._is_repeat(path, written[path]))]:
            self._newest = self._looked_until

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

    def _find_torn(self, written: dict[str, int], deadline: float) -> Iterator[tuple[str, Torn]]:
        in_order = sorted(written, key=written.__getitem__, reverse=True)
        for index, path in enumerate(in_order[:MOST_READ], 1):
            if time.monotonic() > deadline:
                return
            earlier = checkpoint_formats.earlier_steps(path, in_order[index:])
            cut_off, missing = checkpoint_formats.flaws(
                path, earlier[:2], deadline, same_ranks=not self._is_elastic
            )
            if cut_off or missing:
                is_pointer = checkpoint_formats.is_pointer(path)
                before = _first_whole(earlier, deadline)
                beside = before or _first_whole(_others_beside(path, in_order), deadline)
                companions = checkpoint_formats.of_same_step(path, in_order)
                real = os.path.realpath(path)
                if is_pointer and not beside:  # it may be any empty file, such as `last_run`
                    continue
                yield (
                    path,
                    Torn(
                        real,
                        written[path] - self._since,
                        time.time() - written[path] / 1e9,
                        cut_off,
                        missing,
                        bool(before),
                        tuple(map(os.path.realpath, companions)),
                        real if is_pointer else checkpoint_formats.pointer_to(path),
                        os.path.basename(beside),
                    ),
                )

    def _is_second_name(self, link: os.DirEntry[str]) -> bool:
        """Of what the search finds anyway, as `last.ckpt` often is."""
        if not (link.is_dir() or is_checkpoint(link.path, self._are_named)):
            return False
        target = Path(os.path.realpath(link))
        roots = filter(target.is_relative_to, map(os.path.realpath, self._paths))
        ways = (target.relative_to(root).parts for root in roots)
        is_searched = any(not any(map(SKIPPED_FOLDERS.fullmatch, way)) for way in ways)
        # A file may count as a checkpoint only by the link's name.
        inside = "/file" * link.is_dir()
        by_link, by_target = (
            is_checkpoint(f"{each}{inside}", self._are_named) for each in (link.path, target)
        )
        return is_searched and (by_target or not by_link)

    def _find(self, deadline: float) -> Iterator[tuple[str, os.stat_result]]:
        """Folders that have changed lately are searched first. A step's may still be empty."""
        folders = []
        for path in self._paths:
            with contextlib.suppress(OSError):
                if os.path.isdir(path):
                    folders.append((-time.time_ns(), path))
                elif is_checkpoint(path):
                    yield path, os.stat(path)
        heapq.heapify(folders)
        while folders and time.monotonic() < deadline:
            with contextlib.suppress(OSError), os.scandir(heapq.heappop(folders)[1]) as entries:
                for entry in entries:
                    if time.monotonic() > deadline:
                        break
                    with contextlib.suppress(OSError):
                        is_folder = entry.is_dir()
                        if entry.is_symlink() and self._is_second_name(entry):
                            continue
                        if is_folder and not SKIPPED_FOLDERS.fullmatch(entry.name):
                            heapq.heappush(folders, (-entry.stat().st_mtime_ns, entry.path))
                        if is_checkpoint(entry.path, self._are_named) and (
                            _is_empty_step(entry) if is_folder else entry.is_file()
                        ):
                            yield entry.path, entry.stat()


def _is_empty_step(folder: os.DirEntry[str]) -> bool:
    return bool(checkpoint_formats.STEP_FOLDER.fullmatch(folder.name)) and not os.listdir(folder)


def _others_beside(path: str, checkpoints: Iterable[str]) -> Iterator[str]:
    """Those that are numbered."""
    for each in checkpoints:
        folder, name = os.path.split(each)
        if each != path and folder == os.path.dirname(path) and re.search(r"\d", name):
            yield each


def _first_whole(paths: Iterable[str], deadline: float) -> str:
    return next((e for e in paths if not any(checkpoint_formats.flaws(e, (), deadline))), "")
