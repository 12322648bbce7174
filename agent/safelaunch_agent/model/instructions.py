"""What the state machines ask of the daemon."""

from msgspec import Struct

from safelaunch_agent.model.incidents import Verdict
from safelaunch_agent.model.job_history import AnyEntry
from safelaunch_agent.model.messages import Directive, LimitWarning, NodeStatus, Placement
from safelaunch_agent.model.notices import Say
from safelaunch_agent.model.rank_messages import Order
from safelaunch_agent.model.report import JobEvent


class Exit(Struct, frozen=True):
    verdict: Verdict


class SendDirective(Struct, frozen=True):
    node_id: str
    directive: Directive


class OpenStore(Struct, frozen=True):
    pass


class CloseStore(Struct, frozen=True):
    pass


class KillStore(Struct, frozen=True):
    """It serves nobody any more, so it need not outlive the ranks."""


class SettleRequeue(Struct, frozen=True):
    """Have the job requeued if that is due, and answer with `RequeueSettled`."""

    verdict: Verdict


class LendPort(Struct, frozen=True):
    """An attempt begins, and its store may be meant to have the named port."""


class ReclaimPort(Struct, frozen=True):
    """That store has closed, and the job gathers again."""


class ReleasePorts(Struct, frozen=True):
    pass


class WriteReport(Struct, frozen=True):
    verdict: Verdict


class Announce(Struct, frozen=True):
    event: JobEvent


class AddToHistory(Struct, frozen=True):
    entry: AnyEntry


class LookForCheckpoints(Struct, frozen=True):
    """Answer with `CheckpointsSeen`."""


class PrepareRestart(Struct, frozen=True):
    """Answer with `RestartPrepared`."""

    failure: JobEvent  # for `--before-restart`
    set_aside: tuple[str, ...] = ()


class AskSlurm(Struct, frozen=True):
    """Keep asking it about the job, until there is a `SlurmAnswered`."""


class CheckSpare(Struct, frozen=True):
    """Answer with a `Fault` if the node is unfit."""


class RenewLease(Struct, frozen=True):
    """For the `GuardsLease`."""

    clock: float
    confirmed: float
    length: float | None  # None while no lease applies


class SendStatus(Struct, frozen=True):
    status: NodeStatus


class StartRanks(Struct, frozen=True):
    placement: Placement


class SignalRank(Struct, frozen=True):
    local_rank: int
    number: int
    only_if_caught: bool = False


class NotifyRank(Struct, frozen=True):
    """Signal the script's own process, and none of its children."""

    local_rank: int
    number: int
    only_if_caught: bool = False


class WarnRank(Struct, frozen=True):
    """Unless that would kill it. If it is sent the signal, answer with `RankWarned`."""

    local_rank: int
    warning: LimitWarning


class LookForSave(Struct, frozen=True):
    """Answer with `SaveSeen`."""

    local_rank: int
    signal: int
    again: bool = False  # after a moment, and with its stacks


class Release(Struct, frozen=True):
    local_rank: int
    in_vain: bool = False  # no peer is left to complete what the rank has pending


class OrderRank(Struct, frozen=True):
    local_rank: int
    order: Order
    call: int = 0


class Inspect(Struct, frozen=True):
    """Look at a lingering rank from outside, and answer with `LingerSeen`."""

    local_rank: int


class MeasureWork(Struct, frozen=True):
    """Answer with a `WorkSeen` for each rank that was also measured the last time."""

    local_ranks: tuple[int, ...]


class TakeStacks(Struct, frozen=True):
    """Answer with `StacksTaken`."""

    local_rank: int
    fatal: bool = False  # a stopped rank may be continued for it
    deep: bool = False  # with its children, and if `fatal` with its native frames
    quick: bool = False  # nothing that takes time: the rank may be about to save


class ShowHolders(Struct, frozen=True):
    """Warn with `heading`, and the threads and children that hold the rank, with their stacks."""

    local_rank: int
    heading: str


class Sweep(Struct, frozen=True):
    """End the ranks' descendants, and answer with `Swept`. A later one replaces an earlier."""

    spare_workers: bool = False
    kill_now: bool = False


RankInstruction = (
    SignalRank
    | NotifyRank
    | WarnRank
    | LookForSave
    | Release
    | OrderRank
    | Inspect
    | MeasureWork
    | TakeStacks
    | ShowHolders
)
StoreInstruction = OpenStore | CloseStore | KillStore
NodeInstruction = (
    Say
    | Exit
    | SendStatus
    | StartRanks
    | Sweep
    | RenewLease
    | CheckSpare
    | RankInstruction
    | StoreInstruction
)
CoordinatorInstruction = (
    Say
    | Exit
    | SendDirective
    | LendPort
    | ReclaimPort
    | ReleasePorts
    | SettleRequeue
    | WriteReport
    | Announce
    | AddToHistory
    | LookForCheckpoints
    | PrepareRestart
    | AskSlurm
)
