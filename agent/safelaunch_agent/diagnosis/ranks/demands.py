"""Whether a rank that has finished still owes its peers something."""

from collections.abc import Iterable

from safelaunch_agent.model.messages import Demand
from safelaunch_agent.model.rank_messages import Evidence
from safelaunch_agent.model.waits import WaitKind, is_conjecture

MOST_DEMANDS = 256


def of_rank(rank: int, evidence: Evidence, destroying: bool) -> list[Demand]:
    waits = [
        wait
        for wait in evidence.waits
        if wait.kind is not WaitKind.INIT and not is_conjecture(wait, evidence.recorder_problem)
    ]
    collectives = [wait for wait in waits if wait.kind is WaitKind.COLLECTIVE]
    parked = evidence.parked and not evidence.way_out
    stuck = evidence.at_barrier or parked
    # What is pending on a GPU holds up only a rank that waits for it. An exit does not.
    held = destroying if evidence.at_barrier else parked and evidence.is_held
    held &= all(wait.on_device for wait in waits if wait.kind is not WaitKind.UNKNOWN)
    return [
        Demand(
            rank,
            wait.operation,
            wait.group,
            wait.last_sequence,
            wait.peer,
            held if wait.on_device else stuck,
            wait.purpose,
        )
        for wait in collectives or waits
        # NCCL does not notice that a rank leaves, so nothing is gained by letting one go.
        if not wait.on_device or wait.kind is WaitKind.COLLECTIVE
    ]


def merge(demands: Iterable[Demand]) -> tuple[Demand, ...]:
    """The strongest demand on each group or peer, so that the list does not grow with the job."""
    ordered = sorted(demands, key=lambda demand: (demand.stuck, demand.sequence, -demand.rank))
    strongest = {(demand.group, demand.peer): demand for demand in ordered}
    return tuple(strongest.values())[-MOST_DEMANDS:]


def is_vague(demand: Demand) -> bool:
    """As gloo's `irecv(...).wait()` is: it could be for any rank."""
    return demand.group is None and demand.peer is None


def may_be_owed(demand: Demand, finished: Evidence) -> bool:
    """Enough to let the rank leave the barrier, which is all that torchrun would have done."""
    if demand.group is None:
        return demand.peer in (None, finished.group_rank)
    progress = finished.groups.get(demand.group)
    return progress is not None and progress.enqueued < demand.sequence


def is_never_met(demand: Demand, finished: Evidence) -> bool:
    """Enough to fail the job, given that the rank will start no more collectives."""
    return (
        demand.group is not None
        and demand.stuck
        and may_be_owed(demand, finished)
        and not any(progress.pending for progress in finished.groups.values())
    )


def ends_when_rank_leaves(demand: Demand, finished: Evidence) -> bool:
    return demand.group is None or finished.groups[demand.group].raises_on_close
