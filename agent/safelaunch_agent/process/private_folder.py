"""The folder for an agent's local sockets and scratch files, which only its user can open."""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from safelaunch_agent.model.incidents import EXIT_FAILURE
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.probes import procfs

LONGEST_PATH = 90  # a socket's whole path must fit into 107 bytes
LOCK = "lock"


def candidates() -> list[Path]:
    """Named before one is made, so that the guard can remove it whenever the agent is killed."""
    name = _prefix() + secrets.token_urlsafe(6)
    parents = filter(None, (os.environ.get("TMPDIR"), "/tmp", "/dev/shm"))
    folders = (Path(os.path.abspath(parent), name) for parent in parents)
    return [each for each in folders if len(os.fsencode(each)) <= LONGEST_PATH]


@contextlib.contextmanager
def private_folder(folders: Sequence[Path]) -> Iterator[Path]:
    """The first of them that can be made."""
    problems = []
    for folder in folders:
        with contextlib.ExitStack() as cleanup:
            try:
                folder.mkdir(mode=0o700)
                cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
                lock = cleanup.enter_context(open(folder / "unlocked", "wb", buffering=0))
                lock.write(b"\n")  # which fails on a full disk
                fcntl.flock(lock, fcntl.LOCK_EX)
                os.rename(lock.name, folder / LOCK)
            except OSError as error:
                problems.append(f"{folder.parent}: {error.strerror}")
                continue
            _remove_abandoned(folder)
            yield folder
            return
    text = f"cannot make a temporary folder ({'; '.join(problems)}); point TMPDIR at a writable one"
    raise LaunchError(text, EXIT_FAILURE)


def _prefix() -> str:
    """By boot, since a lock may not show on another machine that shares the file system."""
    return f"safelaunch-{procfs.read('sys/kernel/random/boot_id')[:8]}-"


def _remove_abandoned(own: Path) -> None:
    """When an agent and its guard are killed together, as by SLURM, nobody removes their folder."""
    for folder in own.parent.glob(f"{_prefix()}*"):
        with contextlib.suppress(OSError):
            if folder != own and folder.lstat().st_uid == os.geteuid():
                with open(folder / LOCK, "r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
