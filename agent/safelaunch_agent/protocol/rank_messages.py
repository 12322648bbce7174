"""What a rank and its agent tell each other."""

import enum

from msgspec import Struct

from safelaunch_agent.protocol.messages import Demand

CONFIG_VARIABLE = "_SAFELAUNCH_RANK"
STACK_SIGNAL_OFFSET = 7  # from SIGRTMIN


class RankConfig(Struct, frozen=True):
    """Handed to the bootstrap as JSON in `CONFIG_VARIABLE`."""

    version: int
    announce_fallback: bool
    agent_socket: str
    stack_file: str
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
    console_fd: int | None  # the agent's stdout, for a rank whose own leads elsewhere


class ScriptError(Struct, frozen=True):
    text: str
    lost_peer: bool = False


class GroupProgress(Struct, frozen=True):
    enqueued: int
    pending: bool
    raises_on_close: bool  # gloo fails its peers' calls when a rank leaves; NCCL may wait on


class ThreadView(Struct, frozen=True):
    id: int
    name: str
    holds_exit: bool
    in_destroy: bool
    in_python_lock: bool
    stack: str


class Beat(Struct, frozen=True, tag=True):
    pass


class Evidence(Struct, frozen=True, tag=True):
    """The answer to `Order.PROBE`."""

    at_barrier: bool = False  # if so, `groups` is final
    group_rank: int | None = None
    groups: dict[str, GroupProgress] = {}
    demands: tuple[Demand, ...] = ()
    threads: tuple[ThreadView, ...] = ()
    own_threads: tuple[int, ...] = ()  # the bootstrap's, whose work is not the script's


class Returned(Struct, frozen=True, tag=True):
    """The script's last line has run. Its threads and exit handlers are still to come."""

    status: int
    error: ScriptError | None = None


class Arrived(Struct, frozen=True, tag=True):
    """The rank is about to destroy its groups. The agent's reply lets it."""

    barrier: int
    exiting: bool  # False for the script's own call
    unwinding: ScriptError | None = None


class Destroyed(Struct, frozen=True, tag=True):
    """The script's own `destroy_process_group()` has come back."""


class Finalizing(Struct, frozen=True, tag=True):
    """Only the interpreter's shutdown is left, in which the bootstrap hears no more orders."""


Report = Beat | Evidence | Returned | Arrived | Destroyed | Finalizing


class RankMessage(Struct, frozen=True):
    attempt: int
    local_rank: int
    pid: int
    report: Report


class Order(bytes, enum.Enum):
    PROBE = b"probe"
    STOP_WAITING = b"stop waiting"  # give up on what holds the exit, and finalise normally
    EXIT_NOW = b"exit now"  # flush, and leave without finalising
