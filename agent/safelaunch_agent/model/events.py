"""What the daemon tells the state machines."""

import enum
from collections.abc import Collection, Mapping

from msgspec import Struct

from safelaunch_agent.model.checkpoints import CheckpointsSeen
from safelaunch_agent.model.gpus import Gpu
from safelaunch_agent.model.incidents import Incident, Verdict
from safelaunch_agent.model.messages import (
    AgentKilled,
    Directive,
    LeftFile,
    LimitWarning,
    NodeStatus,
)
from safelaunch_agent.model.outlook import Outlook
from safelaunch_agent.model.rank_messages import RankNews, ScriptError
from safelaunch_agent.model.shortages import Shortage
from safelaunch_agent.model.stacks import Crash, Frame, ThreadStack


class Tick(Struct, frozen=True):
    pass


class StoreSeen(Struct, frozen=True):
    stopped: bool  # by a signal


class StoreExited(Struct, frozen=True):
    how: str


class Preempted(Struct, frozen=True):
    """SLURM's SIGTERM has only begun a grace of this many seconds."""

    grace: float


class RequeueSettled(Struct, frozen=True):
    verdict: Verdict  # the final one


class ReportWritten(Struct, frozen=True):
    """Or it has failed, or takes too long to wait for."""


class HungUp(Struct, frozen=True):
    """A node's connection was closed. A live agent is back within a moment."""

    node_id: str
    refused: bool = False  # and its host says that the agent's port is closed


class BackendAnswered(Struct, frozen=True):
    """So a node that asks the rendezvous backend is told of this head."""


class SlurmAnswered(Struct, frozen=True):
    """And has not requeued the job."""


class NodesUnfit(Struct, frozen=True):
    """SLURM has them down or draining."""

    reasons: Mapping[str, str]  # by the node's name
    may_requeue: bool = True  # False if they still run the job, and no others could
    taken: Collection[str] = ()  # those that are down, and so no longer the job's


class LimitNear(Struct, frozen=True):
    """From the time of `--warn-before` on."""

    seconds_left: float  # `math.inf` if the limit has grown since


class RestartPrepared(Struct, frozen=True):
    """Or that has failed, or has been given up."""


class StepEnded(Struct, frozen=True):
    """srun has exited, so no agent is left or to come."""

    exit_code: int


class Source(enum.Enum):
    """One signal may reach a node by several of these ways."""

    DIRECT = "the agent's own process"
    GUARD = "the guard, which the ranks take for the launcher"
    LAUNCHER = "the safelaunch that started srun"
    HEAD = "another node, or the head"
    CTL_STOP = "safelaunch-ctl stop"
    CTL_SIGNAL = "safelaunch-ctl signal"


class Signalled(Struct, frozen=True):
    """`signals.py` decides whether it stops the job, or is for the ranks."""

    number: int
    source: Source = Source.DIRECT

    @property
    def by_ctl(self) -> bool:
        return self.source in (Source.CTL_STOP, Source.CTL_SIGNAL)


class HeadGone(Struct, frozen=True):
    """The head's host says that nothing listens on the control port any more."""


class Refused(Struct, frozen=True):
    """The head breaks every handshake off."""


class Fault(Struct, frozen=True):
    """An incident that no rank has reported: the node cannot go on, or ctl wants a restart."""

    incident: Incident


class RankSaid(Struct, frozen=True):
    local_rank: int
    report: RankNews
    wrapped: bool = False  # from a Python process beneath the rank's own


class SpeakerLeft(Struct, frozen=True):
    """The Python that spoke for the rank has ended or given up, and the rank lives on."""

    local_rank: int
    barriers: int  # it will come to none of these any more
    still_asks_for_stop: bool = False


class RankExited(Struct, frozen=True):
    local_rank: int
    returncode: int | None  # negative for a signal; None if it never started or nobody saw its end
    crash: Crash | None = None
    memory_kill: str | None = None  # the cgroup's figures, if it has had a process killed
    fatal_error: ScriptError | None = None  # native code's, or those of a Python beneath the rank
    dead: tuple[ThreadStack, ...] = ()  # its threads and children that have failed, the latest last
    dead_from_outside: bool = False  # such an error has ended one of them
    last_stack: tuple[Frame, ...] = ()  # as of its last beat


class RankSeen(Struct, frozen=True):
    """What the kernel shows of a rank."""

    local_rank: int
    stopped: bool
    uninterruptible: bool = False
    traced: bool = False  # a debugger holds it


class WorkSeen(Struct, frozen=True):
    local_rank: int
    working: bool
    in_kernel: bool = False
    sending: bool = False


class StacksTaken(Struct, frozen=True):
    local_rank: int
    threads: tuple[ThreadStack, ...]
    quick: bool = False  # as its `TakeStacks` was


class SaveSeen(Struct, frozen=True):
    local_rank: int
    files: tuple[str, ...] = ()  # the checkpoints that it is writing
    threads: tuple[ThreadStack, ...] = ()
    has_handler: bool = False  # for the signal that it is about to get


class RankWarned(Struct, frozen=True):
    """It has been sent the time limit's warning."""

    local_rank: int
    warning: LimitWarning


class LingerSeen(Struct, frozen=True):
    local_rank: int
    outlook: Outlook


class Swept(Struct, frozen=True):
    gpus: tuple[Gpu, ...] = ()  # as they were when the attempt failed
    left_in_shm: tuple[LeftFile, ...] = ()
    shortages: tuple[Shortage, ...] = ()


RankEvent = (
    RankSaid
    | SpeakerLeft
    | RankExited
    | RankSeen
    | WorkSeen
    | StacksTaken
    | SaveSeen
    | RankWarned
    | LingerSeen
)
StoreEvent = StoreSeen | StoreExited
NodeEvent = (
    Tick | Directive | Signalled | HeadGone | Refused | Fault | Swept | RankEvent | StoreEvent
)
CoordinatorEvent = (
    Tick
    | NodeStatus
    | AgentKilled
    | HungUp
    | BackendAnswered
    | SlurmAnswered
    | Preempted
    | RequeueSettled
    | ReportWritten
    | Fault
    | Signalled
    | NodesUnfit
    | CheckpointsSeen
    | LimitNear
    | RestartPrepared
    | StepEnded
)
