"""What a rank and its agent tell each other."""

import enum

from msgspec import Struct

from safelaunch_agent.model.checkpoints import ErrorsPaths
from safelaunch_agent.model.ddp_state import DdpState
from safelaunch_agent.model.gpu_faults import GpuFault
from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.stacks import Frame, ThreadStack
from safelaunch_agent.model.time_use import Burst, CollectiveTimes, TimeSlice
from safelaunch_agent.model.waits import RecorderProblem, Spans, Wait, WayOut

CONFIG_VARIABLE = "_SAFELAUNCH_RANK"
MOST_THREADS = 64  # that a rank shows


class RankConfig(Struct, frozen=True):
    """Handed to the bootstrap as JSON in `CONFIG_VARIABLE`."""

    version: int
    announce_fallback: bool
    agent_socket: str
    stack_file: str
    crash_file: str
    workers_files: tuple[str, str]  # where its loader's workers are asked for samples, and answer
    stack_signal: int
    job_nonce: str
    attempt: int
    rank: int
    local_rank: int
    world_size: int
    on_head: bool
    store: tuple[str, int]
    endpoint: tuple[str, int] | None
    beat_interval: float
    barrier_timeout: float
    slow_warning: float  # 0 is never
    # For a rank whose stdout leads elsewhere, the agent's: its descriptor, device and inode.
    console: tuple[int, tuple[int, int]] | None
    tasks_port: int | None = None  # under --per-task: MASTER_PORT, which is not the store's


class GroupProgress(Struct, frozen=True):
    enqueued: int
    pending: bool
    raises_on_close: bool  # gloo fails its peers' calls when a rank leaves; NCCL may wait on


class ThreadView(Struct, frozen=True):
    id: int
    stack: ThreadStack
    holds_exit: bool = False
    in_destroy: bool = False
    in_python_lock: bool = False
    alarm: float = 0.0  # the seconds until SIGALRM's handler runs on it


class Section(Struct, frozen=True):
    name: str
    timeout: float | None  # None leaves it to --hang-timeout


class InSections(Struct, frozen=True, tag=True):
    """Sent at each change. Beats repeat it, since a burst of changes may overflow the queue."""

    changes: int = 0
    sections: dict[int, Section] = {}  # those that are open, each by a number of its own


class Beat(Struct, frozen=True, tag=True):
    """Only what costs next to nothing to find out."""

    progress: int = 0  # it changes when a collective completes, or the script reports progress
    waiting: bool = False
    gpu_work: int = 0  # replays, and waits for the GPU that have ended
    initialised: bool = False
    has_torch: bool = False
    calls_heartbeat: bool = False
    step: int | None = None
    own_threads: tuple[int, ...] = ()  # the bootstrap's, the one that beats first
    sections: InSections | None = None
    stack: tuple[Frame, ...] = ()  # the main thread's, in case the rank ends without a word


class Evidence(Struct, frozen=True, tag=True):
    """The answer to `Order.PROBE`, `Order.STACKS` and `Order.LAST_STACKS`."""

    at_barrier: bool = False  # if so, `groups` is final
    group_rank: int | None = None
    groups: dict[str, GroupProgress] = {}
    waits: tuple[Wait, ...] = ()
    subgroups: dict[str, Spans] = {}  # the newest, and any that it is making: each one's ranks
    last_call: Wait | None = None  # the latest collective, whether it has ended or not
    parked: bool = False  # the main thread has not moved since the last look
    in_wait: bool = False
    blocked: bool = False
    on_gpu: bool = False  # it stands in one wait for its GPU
    in_debugger: bool = False
    recorder_problem: RecorderProblem | None = None
    way_out: WayOut | None = None
    guarded_lines: tuple[tuple[bytes, int], ...] = ()  # where a timeout's error might be caught
    threads: tuple[ThreadView, ...] = ()
    with_stacks: bool = False
    unread: tuple[ThreadStack, ...] = ()  # the errors of its futures, if `with_stacks`
    managers: tuple[int, ...] = ()  # the children that serve a `multiprocessing.Manager()`

    @property
    def is_held(self) -> bool:
        return self.in_wait or self.on_gpu


class Threads(Struct, frozen=True, tag=True):
    """The answer to `Order.THREADS`."""

    threads: tuple[ThreadView, ...]
    unread: tuple[ThreadStack, ...] = ()


class ScriptError(Struct, frozen=True):
    text: str
    kind: Cause = Cause.RANK_FAILED
    frames: tuple[Frame, ...] = ()
    details: tuple[str, ...] = ()
    evidence: Evidence | None = None  # the wait that it broke off
    gpu_fault: GpuFault | None = None
    childs_code: int | None = None  # it may only pass on that a subprocess has ended with this
    from_outside: bool = False  # anywhere in its chain
    exception: str = ""  # the name of the type that `text` tells of; none for an exit or a crash
    childs_signal: int | None = None  # it only passes on that this has killed a child
    paths: ErrorsPaths | None = None
    ddp: DdpState | None = None
    ranks_named: tuple[int | None, ...] = ()  # in its message; None stands for "this process"
    relayed: tuple[int, ...] = ()  # it only passes on that these ranks have failed
    errno: int | None = None  # anywhere in its chain, if it tells of something that has run out


class Hello(Struct, frozen=True, tag=True):
    """A Python's first word."""

    nested: bool = False  # it is beneath another, and about to join the job's group


class GaveUp(Struct, frozen=True, tag=True):
    """Our part in this Python has ended, and the script runs on."""


class Initialising(Struct, frozen=True, tag=True):
    """The script has called `init_process_group()`."""


class UnusualInit(Struct, frozen=True, tag=True):
    """The init under way has another rank, size or address than the job gave. That may be right."""

    rank: int
    world_size: int
    address: str | None  # None for a file, or a store that the script has made
    jobs_address: str
    has_store: bool  # it has reached it
    frames: tuple[Frame, ...]  # the user's

    @property
    def on_jobs_store(self) -> bool:
        return self.address == self.jobs_address


class Initialised(Struct, frozen=True, tag=True):
    """The default group has been made."""

    job_wide: bool = True
    uses_nccl: bool = False


class AsksForStop(Struct, frozen=True, tag=True):
    """Comes before the first `stop_requested()`. The reply is an order."""


class Warned(Struct, frozen=True, tag=True):
    """SIGUSR1 has reached a script with no handler of its own, perhaps not through us."""


class CallsMade(Struct, frozen=True, tag=True):
    """The answer to `Order.HOLD_CALLS`."""

    count: int


class Returned(Struct, frozen=True, tag=True):
    """The script's last line has run. Its threads and exit handlers are still to come."""

    status: int
    error: ScriptError | None = None
    heeds_warning: bool = True  # it has a handler for SIGUSR1, or has been told to stop
    has_work_left: bool = False  # a callback of ours has ended it


class Arrived(Struct, frozen=True, tag=True):
    """The rank is about to destroy its groups. The agent's reply lets it."""

    barrier: int
    exiting: bool  # False for the script's own call
    unwinding: ScriptError | None = None
    pending: Evidence | None = None  # what the GPU has yet to complete, and the destroy waits for


class Destroyed(Struct, frozen=True, tag=True):
    """The script's own `destroy_process_group()` has come back."""


class Finalizing(Struct, frozen=True, tag=True):
    """Only the interpreter's shutdown is left, in which the bootstrap hears no more orders."""


RankNews = (
    Hello
    | GaveUp
    | AsksForStop
    | CallsMade
    | Warned
    | Beat
    | TimeSlice
    | Burst
    | CollectiveTimes
    | Evidence
    | Threads
    | Initialising
    | UnusualInit
    | Initialised
    | InSections
    | Returned
    | Arrived
    | Destroyed
    | Finalizing
)


class RankMessage(Struct, frozen=True):
    attempt: int
    local_rank: int
    pid: int
    report: RankNews
    serial: int = 0  # of a report that waits for its reply


class Order(enum.Enum):
    PROBE = "probe"
    STACKS = "stacks"  # a probe that spares no cost, with every thread's stack
    LAST_STACKS = "last stacks"  # and with DDP's state, for which the rank must not run on
    THREADS = "threads"  # the stacks alone, which take no time
    SAMPLE = "sample"  # for `call` milliseconds
    SPREAD_SAMPLES = "spread samples"  # from now on, take those of a note over `call` milliseconds
    TIME_COLLECTIVES = "time collectives"  # of the last `call` milliseconds
    STOP_WAITING = "stop waiting"  # give up on what holds the exit or the destroy
    EXIT_NOW = "exit now"  # flush, and leave without finalising
    CARRY_ON = "carry on"  # this and the next two are about `stop_requested()`
    HOLD_CALLS = "hold calls"
    STOP_AT_CALL = "stop at call"


class OrderMessage(Struct, frozen=True):
    order: Order | None = None  # None in a bare reply
    call: int = 0
    serial: int = 0  # of the report that it replies to
    earlier_groups: int = 0  # job-wide ones, made by the rank's earlier Pythons
