"""Picks the cheapest cure that can work."""

import enum
from dataclasses import dataclass

from safelaunch_agent.recovery.blame import Blame


class Cure(enum.Enum):
    RESTART = "restart in place"
    EXCHANGE = "give the suspect another node's ranks, to see where the error goes"
    SWAP = "put a spare in the node's place"
    SHRINK = "go on with fewer nodes"
    REQUEUE = "ask SLURM for other nodes"
    STOP = "give up"


@dataclass(frozen=True)
class Means:
    size: int  # how many nodes the last attempt had
    least: int
    fit_nodes: int  # spares included, and the blamed ones left out
    restarts_left: bool
    can_requeue: bool


def choose(blame: Blame, means: Means) -> Cure:
    """A bad node uses up no restart: the spares and --max-requeues bound that."""
    if blame is Blame.NODE:
        if means.fit_nodes >= means.least:
            return Cure.SWAP if means.fit_nodes >= means.size else Cure.SHRINK
        return Cure.REQUEUE if means.can_requeue else Cure.STOP
    if blame is Blame.CODE or not means.restarts_left:
        return Cure.STOP
    if blame is Blame.SUSPECT and means.fit_nodes >= means.size:
        return Cure.SWAP
    return Cure.EXCHANGE if blame is Blame.SUSPECT and means.size > 1 else Cure.RESTART
