"""Picks the cheapest cure that can work."""

import enum
from dataclasses import dataclass

from safelaunch_agent.recovery.blame import Blame, Finding, Ground

FIRST_PAUSE, LONGEST_PAUSE = 4.0, 120.0


class Cure(enum.Enum):
    START_SCRIPT = "the nodes have passed their check"
    CHECK_AGAIN = "the check was cut short, or has new nodes to see"
    DROP_NODE = "go on without the node that has failed its check"
    REGROUP = "go on with whichever nodes are there"
    RESTART = "restart in place"
    EXCHANGE = "give the suspect another node's ranks, to see where the error goes"
    TRY_SPARE = "give the suspect's ranks to a spare, and keep it as a spare"
    SWAP = "put a spare in the node's place"
    SHRINK = "go on with fewer nodes"
    REQUEUE = "ask SLURM for other nodes"
    STOP = "the job is over, well or not"

    @property
    def goes_on(self) -> bool:
        return self not in (Cure.REQUEUE, Cure.STOP)


@dataclass(frozen=True)
class Means:
    size: int  # how many nodes the last attempt had
    least: int
    fit_nodes: int  # spares included, and the blamed ones left out
    restarts_left: bool
    can_requeue: bool


def choose(finding: Finding, means: Means) -> Cure:
    """A bad node uses up no restart: the spares and --max-requeues bound that."""
    blame = finding.blame
    if blame is Blame.NODE:
        if means.fit_nodes >= means.least:
            return Cure.SWAP if means.fit_nodes >= means.size else Cure.SHRINK
        return Cure.REQUEUE if means.can_requeue else Cure.STOP
    if blame in (Blame.CODE, Blame.OUTAGE) or not means.restarts_left:
        return Cure.STOP
    if blame is Blame.NOBODY:
        return Cure.RESTART
    has_spare = means.fit_nodes >= means.size
    # Only an exchange can prove a node bad, since a spare has no ranks to fail with.
    if means.size > 1 and (finding.ground is Ground.FAILS_AGAIN_STUCK or not has_spare):
        return Cure.EXCHANGE
    return Cure.TRY_SPARE if has_spare else Cure.RESTART


def pause_after(outages: int) -> float:
    """None after the first, which may have been a single lost connection."""
    doublings = min(outages - 2, 10)
    return min(FIRST_PAUSE * 2.0**doublings, LONGEST_PAUSE) if outages > 1 else 0.0
