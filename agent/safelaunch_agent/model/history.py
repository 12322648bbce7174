"""What happened in each attempt, kept for the report."""

from collections.abc import Sequence

from msgspec import Struct

from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.messages import RankEnd
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.stacks import Stacks, fold

MOST_ATTEMPTS = 100
MOST_EVENTS = 1000
MOST_RANKS = 100_000  # whose ends are kept, in all attempts but the first and the last


class NodeEnds(Struct):
    host: str
    ranks: Sequence[RankEnd]
    clock_offset: float  # from their moments to the head's clock


class AttemptRecord(Struct):
    number: int
    timeline: list[tuple[float, str]] = []
    root_cause: Incident | None = None
    ends: list[NodeEnds] = []  # in the order of the ranks
    stacks: tuple[Stacks, ...] = ()


class History:
    """Bounded, since a job may restart for weeks. The first attempt is always kept."""

    def __init__(self) -> None:
        self.attempts: list[AttemptRecord] = []

    def begin(self, number: int) -> None:
        self.attempts.append(AttemptRecord(number))
        del self.attempts[1 : 1 - MOST_ATTEMPTS]

    def note(self, event: str, now: float) -> None:
        if self.attempts:
            timeline = self.attempts[-1].timeline
            timeline.append((now, event))
            del timeline[1 : 1 - MOST_EVENTS]

    def close(self, root_cause: Incident | None, nodes: Sequence[NodeSnapshot]) -> None:
        record = self.attempts[-1]
        record.root_cause = root_cause
        record.stacks = fold(each for node in nodes for each in node.status.stacks)
        record.ends = list(map(_ends, sorted(nodes, key=lambda node: node.ranks.start)))
        ranks = max(sum(len(each.ranks) for each in record.ends), 1)
        for older in self.attempts[1 : -1 - MOST_RANKS // ranks]:
            older.ends = []


def _ends(node: NodeSnapshot) -> NodeEnds:
    unseen = (RankEnd(rank, None, "was not seen to end", {}) for rank in node.ranks)
    return NodeEnds(node.host, node.status.ends or tuple(unseen), node.on_heads_clock(0))
