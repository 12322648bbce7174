"""Looks, when a rank fails, for what has run out: space, inodes, quota, descriptors, processes."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator, Sequence

import psutil
from msgspec.structs import replace

from safelaunch_agent.model.shortages import Resource, Shortage
from safelaunch_agent.model.wording import printable
from safelaunch_agent.probes import process_tree, procfs

# What a failed call had taken is free again by the time we look.
SPARE_COUNT, SPARE_BYTES = 8, 2**20
TRIAL_WRITE = bytes(4096)


def of_processes(pid: int, error: int | None) -> list[Shortage]:
    """Of a rank that still lives, and of its descendants. `error` is the errno that it has met."""
    found = []
    for each in (pid, *(child.pid for child in process_tree.below(pid))):
        if limit := descriptor_limit_reached(each):
            found = [Shortage(Resource.DESCRIPTORS, limit, in_child=each != pid)]
            break
    if error == errno.EMFILE and not found and (limit := _limit(pid, psutil.RLIMIT_NOFILE)):
        found = [Shortage(Resource.DESCRIPTORS, limit)]
    limit = _limit(pid, psutil.RLIMIT_NPROC)
    if limit and os.getuid() and _has_threads(limit - SPARE_COUNT):
        found.append(Shortage(Resource.USERS_PROCESSES, limit))
    return found


def descriptor_limit_reached(pid: int) -> int | None:
    """The table's size rules nearly every process out, with no need to count."""
    limit = _limit(pid, psutil.RLIMIT_NOFILE)
    if limit and int(procfs.fields(pid, "status").get("FDSize", 0)) >= limit:
        return limit if len(procfs.numbered_entries(pid, "fd")) >= limit - SPARE_COUNT else None
    return None


def file_size_limit(pid: int) -> int | None:
    return _limit(pid, psutil.RLIMIT_FSIZE)


def _limit(pid: int, resource: int) -> int | None:
    with contextlib.suppress(psutil.Error):
        soft, _ = psutil.Process(pid).rlimit(resource)
        return None if soft == psutil.RLIM_INFINITY else int(soft)
    return None


def _has_threads(count: int) -> bool:
    """Whether our user has that many. The node's total mostly spares us the search."""
    total = procfs.read("loadavg").partition("/")[2].partition(" ")[0]
    if total and int(total) < count:
        return False
    statuses = (procfs.fields(pid, "status") for pid in psutil.pids())
    own = (each for each in statuses if each.get("Uid", "").startswith(f"{os.getuid()}\t"))
    return sum(int(each.get("Threads", 0)) for each in own) >= count


def of_file_systems(
    files: Sequence[str], folders: Sequence[str], error: int | None, largest_file: int | None
) -> list[Shortage]:
    """`files` are those that the error is about, and `folders` those that any job writes to.

    It may block for good, on a file server that does not answer.
    """
    mounts: dict[str, str] = {}  # each with the first path on it
    for path in (*files, *folders):
        with contextlib.suppress(OSError, ValueError):
            mounts.setdefault(next(filter(os.path.ismount, _upwards(_folder_of(path)))), path)
    # A write that did not fit may have been undone. Then only the error tells, if it has one place.
    suspects = [mount for mount, path in mounts.items() if path in files]
    found = []
    for mount, path in mounts.items():
        with contextlib.suppress(OSError):
            is_suspect, met = mount in suspects, error if suspects == [mount] else None
            if shortage := _look(path, is_suspect, met, largest_file):
                found.append(
                    replace(
                        shortage,
                        mount=printable(mount),
                        file=printable(path) * is_suspect,
                        is_left=os.path.exists(path),
                        explains=is_suspect or error == errno.ENOSPC,
                    )
                )
    return found


def _look(
    path: str, is_suspect: bool, error: int | None, largest_file: int | None
) -> Shortage | None:
    status = os.statvfs(folder := _folder_of(path))
    size, free = status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize
    if status.f_flag & os.ST_RDONLY:  # as a container's image is, which has no room by design
        return None
    if status.f_files and not status.f_favail:
        return Shortage(Resource.INODES, status.f_files)
    if free < min(SPARE_BYTES, size / 100):
        return Shortage(Resource.SPACE, size)
    if not is_suspect:
        return None
    if os.path.isfile(path) and os.path.getsize(path) == largest_file:
        return Shortage(Resource.FILE_SIZE, os.path.getsize(path))
    error = _try_writing(folder) or error
    if error == errno.EDQUOT:
        return Shortage(Resource.QUOTA)
    return Shortage(Resource.SPACE, size, free=free) if error == errno.ENOSPC else None


def _try_writing(folder: str) -> int | None:
    """Each file system has its own way to ask for a quota, but all refuse a write alike."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(TRIAL_WRITE)
            os.fsync(file.fileno())
    except OSError as error:
        return error.errno if error.errno in (errno.EDQUOT, errno.ENOSPC) else None
    return None


def _folder_of(path: str) -> str:
    """The nearest that exists."""
    return next(filter(os.path.isdir, _upwards(os.path.realpath(path))))


def _upwards(path: str) -> Iterator[str]:
    yield path
    while path != (path := os.path.dirname(path)):
        yield path
