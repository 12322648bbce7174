"""What the head knows of one node in the present attempt."""

from msgspec import Struct

from safelaunch_agent.model.messages import NodeStatus
from safelaunch_agent.model.set_up import NodeFacts


class NodeSnapshot(Struct, frozen=True):
    host: str
    ranks: range
    status: NodeStatus
    heard: float  # when the status came, on the head's clock
    facts: NodeFacts | None = None

    def on_heads_clock(self, moment: float) -> float:
        """By how long before the status it was, so no two hosts' clocks are ever compared."""
        return self.heard - (self.status.clock - moment)
