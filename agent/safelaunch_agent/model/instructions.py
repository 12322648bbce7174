"""What the state machines ask of the daemon."""

from dataclasses import dataclass

from safelaunch_agent.model.incidents import Verdict
from safelaunch_agent.model.job_events import JobEvent
from safelaunch_agent.model.job_history import AnyEntry
from safelaunch_agent.model.messages import Directive, NodeStatus, Placement
from safelaunch_agent.model.rank_messages import Order


@dataclass(frozen=True)
class Say:
    text: str


@dataclass(frozen=True)
class Exit:
    verdict: Verdict


@dataclass(frozen=True)
class SendDirective:
    node_id: str
    directive: Directive


@dataclass(frozen=True)
class OpenStore:
    pass


@dataclass(frozen=True)
class CloseStore:
    pass


@dataclass(frozen=True)
class KillStore:
    """It serves nobody any more, so it need not outlive the ranks."""


@dataclass(frozen=True)
class Requeue:
    notice: str


@dataclass(frozen=True)
class ReleasePorts:
    pass


@dataclass(frozen=True)
class WriteReport:
    verdict: Verdict


@dataclass(frozen=True)
class Announce:
    event: JobEvent


@dataclass(frozen=True)
class AddToHistory:
    entry: AnyEntry


@dataclass(frozen=True)
class LookForCheckpoints:
    """Answer with `CheckpointsSeen`."""


@dataclass(frozen=True)
class CheckSpare:
    """Answer with a `Fault` if the node is unfit."""


@dataclass(frozen=True)
class RenewLease:
    """For the guard's `Lease`."""

    clock: float
    confirmed: float


@dataclass(frozen=True)
class SendStatus:
    status: NodeStatus


@dataclass(frozen=True)
class StartRanks:
    placement: Placement


@dataclass(frozen=True)
class SignalRank:
    local_rank: int
    number: int
    only_if_caught: bool = False


@dataclass(frozen=True)
class NotifyRank:
    """Signal the script's own process, and none of its children."""

    local_rank: int
    number: int
    only_if_caught: bool = False


@dataclass(frozen=True)
class Release:
    local_rank: int
    in_vain: bool = False  # no peer is left to complete what the rank has pending


@dataclass(frozen=True)
class OrderRank:
    local_rank: int
    order: Order
    call: int = 0


@dataclass(frozen=True)
class Inspect:
    """Look at a lingering rank from outside, and answer with `LingerSeen`."""

    local_rank: int


@dataclass(frozen=True)
class MeasureWork:
    """Answer with a `WorkSeen` for each rank that was also measured the last time."""

    local_ranks: tuple[int, ...]


@dataclass(frozen=True)
class TakeStacks:
    """Answer with `StacksTaken`."""

    local_rank: int
    fatal: bool = False  # a stopped rank may be continued for it
    deep: bool = False  # with its children, and if `fatal` with its native frames
    quick: bool = False  # nothing that takes time: the rank may be about to save


@dataclass(frozen=True)
class ShowHolders:
    """Print `heading`, then the threads and children that hold the rank, with their stacks."""

    local_rank: int
    heading: str


@dataclass(frozen=True)
class Sweep:
    """End the ranks' descendants, and answer with `Swept`. A later one replaces an earlier."""

    spare_workers: bool = False
    kill_now: bool = False


RankInstruction = (
    SignalRank | NotifyRank | Release | OrderRank | Inspect | MeasureWork | TakeStacks | ShowHolders
)
StoreInstruction = OpenStore | CloseStore | KillStore
RecoveryInstruction = CheckSpare | RenewLease | StoreInstruction
NodeInstruction = (
    Say | Exit | SendStatus | StartRanks | Sweep | RankInstruction | RecoveryInstruction
)
CoordinatorInstruction = (
    Say
    | Exit
    | SendDirective
    | ReleasePorts
    | WriteReport
    | Announce
    | AddToHistory
    | LookForCheckpoints
    | StoreInstruction
)
