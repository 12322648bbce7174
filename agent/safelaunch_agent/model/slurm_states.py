"""SLURM's many states of a job and of a node, as the few that we act on; and a job's wish."""

import enum
from dataclasses import dataclass

# Seconds between the head's looks. One at the job is a request to the controller, and one at its
# nodes is two. Sites limit requests, and these are all that a running job makes: four a minute.
JOB_POLL, NODES_POLL = 30.0, 60.0


class QueueState(enum.Enum):
    WAITING = "in the queue, perhaps again"
    RUNNING = "running"
    SUSPENDED = "suspended"
    ENDING = "its script has failed, or SLURM is clearing its nodes"
    OVER = "over"


class NodeState(enum.Enum):
    UP = "up"
    DRAINING = "draining"
    FAILING = "failing"
    DOWN = "down"


@dataclass(frozen=True)
class NodesWanted:
    """What a job asks SLURM for: `--nodes`, `--nodelist` and `--exclude`."""

    count: int
    named: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
