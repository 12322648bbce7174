"""The life of a job, and the only place that says which phase may follow which.

Theory of operation
-------------------
The head runs one `Coordinator`, and every agent, the head's included, runs one `Node`. Neither
side sends commands or acknowledgements. A node repeats its whole `NodeStatus` and the coordinator
its whole `Directive`, at once when it changes and otherwise as the heartbeat. So a message that is
lost, repeated or late does no harm: the next one says everything again.

The coordinator moves to the next phase when every node has reached the `Stage` that the present
one asks for. The store is closed in CLOSING alone, and every way into CLOSING needs all nodes to
be CLEAR or lost. That is why the store outlives every rank.
"""

import enum


class Phase(enum.Enum):
    """Where the whole job stands."""

    GATHERING = "gathering"  # waiting for nodes
    RUNNING = "running"  # the store is open; ranks run, meet at the barrier and exit
    STOPPING = "stopping"  # something went wrong: end the ranks, then their descendants
    SWEEPING = "sweeping"  # every rank succeeded: descendants that still work may finish
    CLOSING = "closing"  # nothing of this attempt runs anywhere: close the store
    FINISHED = "finished"  # the verdict is out; the head waits until it has been heard


class Stage(enum.IntEnum):
    """How far one node has come in one attempt. It stands for the slowest of the node's ranks."""

    RUNNING = 0
    RETURNED = 1  # no script is still running its own lines
    REAPED = 2  # the ranks' processes are gone
    CLEAR = 3  # and so are their descendants
    LEAVING = 4  # the node has the verdict


TRANSITIONS: dict[Phase, set[Phase]] = {
    Phase.GATHERING: {Phase.RUNNING, Phase.FINISHED},
    Phase.RUNNING: {Phase.STOPPING, Phase.SWEEPING},
    Phase.STOPPING: {Phase.CLOSING},
    Phase.SWEEPING: {Phase.STOPPING, Phase.CLOSING},
    Phase.CLOSING: {Phase.GATHERING, Phase.FINISHED},
    Phase.FINISHED: set(),
}


class Check(enum.Enum):
    """The preflight check is an attempt like any other, with another command."""

    NONE = "none"
    FIRST = "first"
    ONLY = "only"
