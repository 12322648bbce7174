"""Everything that an agent needs to know, already checked and resolved."""

import enum
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from safelaunch_agent.model.job_history import AnyEntry
from safelaunch_agent.model.set_up import Holding
from safelaunch_agent.model.timeouts import Timeouts

LARGEST_NUMBER = 10**9  # of seconds or of anything else: timers and messages can hold it
FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


class Check(enum.Enum):
    """The preflight check is an attempt like any other, with another command."""

    NONE = "none"
    FIRST = "first"
    ONLY = "only"


@dataclass(frozen=True)
class Backend:
    """One of torch's rendezvous handlers, to be asked where the head is."""

    name: str
    endpoint: str
    config: Mapping[str, str]


@dataclass(frozen=True)
class Rendezvous:
    min_nodes: int
    max_nodes: int
    job_id: str  # nodes join only a head that has the same
    run_id: str
    host: str = "127.0.0.1"
    ports: tuple[int, ...] = (0,)  # the head takes the first that is free
    is_head: bool | None = None  # None: whichever agent on `host` takes the port first
    node_rank: int | None = None
    static: bool = False  # the store gets the named port, and the ranks the named host
    loopback_only: bool = False
    local_addr: str | None = None
    listener_fd: int | None = None  # the head's port, if a parent has already bound it
    backend: Backend | None = None
    agents: int | None = None  # how many were started, if no other can ever join
    head_runs_alone: bool = False  # in a process that has no node
    lost_head: tuple[str, int] | None = None  # if the nodes meet again without it
    past_ranks_end: float = 0.0  # of those under that head, by the monotonic clock
    host_is_slurms: bool = False  # so SLURM may know its address, if DNS does not

    @property
    def is_elastic(self) -> bool:
        return self.min_nodes < self.max_nodes

    @property
    def outlives_head(self) -> bool:
        """Only etcd does not depend on any one node."""
        return self.backend is not None and self.backend.name.startswith("etcd")


@dataclass(frozen=True)
class Command:
    program: tuple[str, ...]
    arguments: tuple[str, ...]  # these may hold macros
    is_python: bool
    script: str | None  # a file that must exist
    has_macros: bool = True  # srun knows none


@dataclass(frozen=True)
class LogSpec:
    """`redirects` and `tee` hold a mask for each local rank: 1 is stdout, 2 stderr."""

    directory: str | None
    redirects: tuple[int, ...]
    tee: tuple[int, ...]
    shown_ranks: frozenset[int] | None = None
    prefix_template: str | None = None
    stdout_filters: tuple[str, ...] = ()
    stderr_filters: tuple[str, ...] = ()
    plugin: str | None = None


@dataclass(frozen=True)
class SlurmJob:
    id: str  # an array's task is named by its index, since the plain id may mean the whole array
    plain_id: str
    end_time: float | None = None  # by the wall clock, from the SLURM versions that tell it
    warn_before: float = 0.0
    requeues: int = 0
    max_requeues: int | None = None  # None without --requeue
    warn_signal: int = signal.SIGUSR1
    counts_every_requeue: bool = True  # False spares those of allocations that have saved
    history_folder: str = ""
    stepless_node: str = ""  # ours, if the job may be preempted and no step would hear of it

    def sparing(self, allocations_that_saved: int) -> "SlurmJob":
        if self.max_requeues is None or self.counts_every_requeue:
            return self
        return replace(self, max_requeues=self.max_requeues + allocations_that_saved)

    def over_limit(self, has_saved: bool) -> str:
        """Why it may not be requeued again; empty if it may, or if it never asks to."""
        if self.max_requeues is None or (has_saved and not self.counts_every_requeue):
            return ""
        if self.requeues < self.max_requeues:
            return ""
        if self.counts_every_requeue:
            return f"--max-requeues is {self.max_requeues}"
        return f"it has been requeued {self.requeues} times, and no new checkpoint was seen"


@dataclass(frozen=True)
class Launcher:
    """Where the `safelaunch` that started srun listens."""

    address: str
    port: int
    token: str
    log_file: bytes | None  # its stderr, if that is a file


@dataclass(frozen=True)
class PerTask:
    """`--per-task`: each rank stands in for one of srun's tasks."""

    own_node: str = ""  # by SLURM's name
    variables: tuple[Mapping[str, str], ...] = ()  # for each local rank: how it is bound
    port: int = 0  # MASTER_PORT, which stays free for a script that hosts a store itself
    withheld: tuple[str, ...] = ()  # of torchrun's variables


@dataclass(frozen=True)
class StepCommand:
    argv: Sequence[str]
    environment: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True)
class Recovery:
    """`--recover`. The head then runs alone, in the batch script's `safelaunch`."""

    nodes: tuple[str, ...]  # by SLURM's names, as are the next two
    own_node: str
    batch_host: str  # empty under salloc
    history_folder: str  # as the head has it, whatever the agents' home
    no_requeue: str  # why the job cannot be requeued; empty if it can
    allocated: int  # how many nodes the job began with; `nodes` lacks any that failed before us
    log_file: bytes | None = None  # the head's stderr, if that is a file
    # Only on the head:
    step: StepCommand | None = None  # it starts the agents
    past: Sequence[AnyEntry] = ()  # the history, up to this allocation's start


@dataclass(frozen=True)
class JobSpec:
    command: Command
    ranks: int
    rendezvous: Rendezvous
    logs: LogSpec
    timeouts: Timeouts
    stop_signals: tuple[int, ...]
    role: str = "default"
    max_restarts: int = 0
    past_restarts: int = 0  # under a head that was lost
    monitor_interval: float = 0.1
    keep_descendants: bool = False
    instrument: bool = True
    environment: Mapping[str, str] = field(default_factory=dict)  # for every rank
    # For each local rank, if it has GPUs of its own: the variables that show it only those.
    devices: tuple[Mapping[str, str], ...] | None = None
    cpus: tuple[frozenset[int], ...] | None = None  # for each local rank
    print_events: bool = False
    error_file: str | None = None
    report: str | None = None
    secret: bytes | None = field(default=None, repr=False)
    seals_secret: bool = False  # without one, the head makes one, and has munge carry it
    check: Check = Check.NONE
    metrics_file: str | None = None
    slow_warning: float = 0.0  # 0 is never
    preload: tuple[str, ...] = ()
    slurm_job: SlurmJob | None = None
    holding: Holding | None = None
    launcher: Launcher | None = None
    shares_console: bool = False  # with the head, so that its verdict is enough
    timer_file: str | None = None  # an empty one leaves the path to the agent
    health_check_port: int | None = None
    recovery: Recovery | None = None
    on_event: str | None = None
    before_restart: str | None = None
    checkpoint_dir: str | None = None
    per_task: PerTask | None = None
    outcome_file: str | None = None  # for the caller of `elastic_launch`

    @property
    def nodes_may_change(self) -> bool:
        return bool(self.recovery) or self.rendezvous.is_elastic
