"""What all parts of one agent share."""

import os
import socket
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import zmq.asyncio

from safelaunch_agent.protocol.incidents import EXIT_FAILURE
from safelaunch_agent.runtime.clock import AwakeClock
from safelaunch_agent.runtime.console import Console
from safelaunch_agent.runtime.spec import JobSpec, LaunchError

LONGEST_FOLDER_PATH = 90  # a socket's whole path must fit into 107 bytes


@dataclass
class Site:
    spec: JobSpec
    console: Console
    folder: Path  # private, and removed by the guard
    host: str = field(default_factory=socket.gethostname)
    clock: AwakeClock = field(default_factory=AwakeClock)
    context: zmq.asyncio.Context = field(default_factory=zmq.asyncio.Context)
    helpers: set[int] = field(default_factory=set)  # our own children, which are not the job's

    @property
    def rank_socket(self) -> str:
        return str(self.folder / "ranks")


def make_private_folder() -> Path:
    problems = []
    for parent in filter(None, (os.environ.get("TMPDIR"), "/tmp", "/dev/shm")):
        try:
            folder = tempfile.mkdtemp(prefix="safelaunch-", dir=os.path.abspath(parent))
        except OSError as error:
            problems.append(f"{parent}: {error.strerror}")
            continue
        if len(os.fsencode(folder)) <= LONGEST_FOLDER_PATH:
            return Path(folder)
        os.rmdir(folder)
    text = f"cannot make a temporary folder ({'; '.join(problems)}); point TMPDIR at a writable one"
    raise LaunchError(text, EXIT_FAILURE)
