"""What is fixed for the whole job."""

from collections.abc import Collection
from dataclasses import dataclass

from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.recovery.policy import Policy


@dataclass(frozen=True)
class JobTerms:
    id: str  # the head's own, and random
    name: str  # a node must have been given the same
    host: str  # the head's
    policy: Policy
    timeouts: Timeouts
    stop_signals: Collection[int]
    run_id: str
    listening_on: str
    # The id of the node whose agent runs the head, and so cannot be done without. It gets node
    # rank 0. None if the head has a process of its own.
    beside: str | None = None
    has_node_ranks: bool = False  # each node has been given its own
    master_addr: str | None = None  # None takes the address by which the nodes reached the head
    agents: int | None = None  # how many were started, if no other can ever join
    tells_layout: bool = False
    writes_report: bool = False
    replaces_head: bool = False  # nodes that lose this head may meet again under another
    is_open: bool = False  # no secret keeps strangers out
