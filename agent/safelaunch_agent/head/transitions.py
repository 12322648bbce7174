"""The life of a job, and the only place that says which phase may follow which.

Theory of operation
-------------------
A job has one head, which runs the `Coordinator`, and each node runs a `Node`. The head has no
ranks. It lives in the agent of node rank 0, or under `--recover` in the batch script's own process.

Neither side sends commands or acknowledgements. A node repeats its whole `NodeStatus` and the
coordinator its whole `Directive`, at once when it changes and otherwise as the heartbeat. So a
message that is lost, repeated or late does no harm: the next one says everything again.

The coordinator moves to the next phase when every node has reached the `Stage` that the present
one asks for. Node rank 0 hosts the store, and closes it in CLOSING alone. Every way into CLOSING
needs all nodes to be CLEAR or lost. That is why the store outlives every rank. (One that is frozen,
and so serves nobody, is killed sooner.)

The barrier and the destroy are no phases: they happen while the job is RUNNING, in
`node/barrier.py`.
"""

import enum

from safelaunch_agent.model.phases import Phase, Stage


class Trigger(enum.Enum):
    ENOUGH_NODES = "enough nodes have joined"
    FAILURE = "an incident is known: a failure, a stop signal, or a change of nodes"
    ALL_REAPED = "every node's ranks are gone"
    ALL_CLEAR = "and so are their descendants"
    RESTART = "the store has closed, and `recovery` wants another attempt"
    VERDICT = "the job is over"


TRANSITIONS: dict[tuple[Phase, Trigger], Phase] = {
    (Phase.GATHERING, Trigger.ENOUGH_NODES): Phase.RUNNING,
    (Phase.GATHERING, Trigger.VERDICT): Phase.FINISHED,
    (Phase.RUNNING, Trigger.FAILURE): Phase.STOPPING,
    (Phase.RUNNING, Trigger.ALL_REAPED): Phase.SWEEPING,
    (Phase.SWEEPING, Trigger.FAILURE): Phase.STOPPING,
    (Phase.SWEEPING, Trigger.ALL_CLEAR): Phase.CLOSING,
    (Phase.STOPPING, Trigger.ALL_CLEAR): Phase.CLOSING,
    (Phase.CLOSING, Trigger.RESTART): Phase.GATHERING,
    (Phase.CLOSING, Trigger.VERDICT): Phase.FINISHED,
}

# What the slowest node must have reached. A node that is lost no longer counts.
STAGE_NEEDED = {Trigger.ALL_REAPED: Stage.REAPED, Trigger.ALL_CLEAR: Stage.CLEAR}
