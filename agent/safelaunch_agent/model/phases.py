"""Where a job and a node stand. `head/transitions.py` says what may follow what."""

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
