"""The folder for an agent's local sockets and scratch files, which only its user can open."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safelaunch_agent.model.incidents import EXIT_FAILURE
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.probes import procfs

LONGEST_PATH = 90  # a socket's whole path must fit into 107 bytes
LOCK = "lock"


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    # By boot, since a lock may not show on another machine that shares the file system.
    prefix = f"safelaunch-{procfs.read('sys/kernel/random/boot_id')[:8]}-"
    problems = []
    for parent in filter(None, (os.environ.get("TMPDIR"), "/tmp", "/dev/shm")):
        with contextlib.ExitStack() as cleanup:
            try:
                folder = Path(tempfile.mkdtemp(prefix=prefix, dir=os.path.abspath(parent)))
                cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
                lock = cleanup.enter_context(open(folder / "unlocked", "wb", buffering=0))
                lock.write(b"\n")  # which fails on a full disk
                fcntl.flock(lock, fcntl.LOCK_EX)
                os.rename(lock.name, folder / LOCK)
            except OSError as error:
                problems.append(f"{parent}: {error.strerror}")
                continue
            if len(os.fsencode(folder)) <= LONGEST_PATH:
                _remove_abandoned(folder, prefix)
                yield folder
                return
    text = f"cannot make a temporary folder ({'; '.join(problems)}); point TMPDIR at a writable one"
    raise LaunchError(text, EXIT_FAILURE)


def _remove_abandoned(own: Path, prefix: str) -> None:
    """When an agent and its guard are killed together, as by SLURM, nobody removes their folder."""
    for folder in own.parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            if folder != own and folder.lstat().st_uid == os.geteuid():
                with open(folder / LOCK, "r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
