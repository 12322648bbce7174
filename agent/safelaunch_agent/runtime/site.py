"""What all parts of one agent share."""

import socket
import time
import uuid
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import zmq

from safelaunch_agent.runtime.channel import Context
from safelaunch_agent.runtime.clock import AwakeClock
from safelaunch_agent.runtime.console import Console
from safelaunch_agent.runtime.curve import Keys
from safelaunch_agent.runtime.spec import JobSpec
from safelaunch_agent.runtime.time_limit import TimeLimit


@dataclass
class Site:
    spec: JobSpec
    console: Console
    folder: Path  # private, and removed by the guard
    ranks_descriptor_limit: int  # as we inherited it
    host: str = field(default_factory=socket.gethostname)
    clock: AwakeClock = field(default_factory=AwakeClock)
    context: Context = field(default_factory=zmq.Context)
    log_folder: Path | None = None  # this run's, once there is one under --log-dir
    job: str = field(default_factory=lambda: uuid.uuid4().hex)  # the head's id, once we know it
    node_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.time)
    helpers: set[int] = field(default_factory=set)  # our own children, which are not the job's

    @cached_property
    def time_limit(self) -> TimeLimit | None:
        return TimeLimit(self.spec.slurm_job, self.console.say) if self.spec.slurm_job else None

    @cached_property
    def keys(self) -> Keys | None:
        return Keys.from_secret(self.spec.secret) if self.spec.secret else None

    @property
    def rank_socket(self) -> str:
        return str(self.folder / "ranks")
