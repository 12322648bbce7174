"""Adds to a root cause what the attempt has left in /dev/shm."""

from collections.abc import Sequence

from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.wording import size, some_of


def add_to(cause: Incident, nodes: Sequence[NodeSnapshot]) -> Incident:
    """The files of the node that has most, and the names of the other nodes."""
    left = {node.host: node.status.left_in_shm for node in nodes if node.status.left_in_shm}
    if not left:
        return cause
    worst, *others = sorted(left, key=lambda host: -sum(file.size for file in left[host]))
    files = some_of(f"{file.name} ({size(file.size)})" for file in left[worst])
    lines = [f"left in /dev/shm on {worst}, new since the start and now unused: {files}"]
    lines += [f"/dev/shm has such files on {some_of(others)} too"] if others else []
    return cause.adding(*lines)
