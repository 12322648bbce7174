"""What happened in each attempt, kept for the report."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.messages import RankEnd
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.stacks import Stacks, fold

MOST_ATTEMPTS = 100
MOST_EVENTS = 1000


class AttemptRecord(Struct):
    number: int
    timeline: list[tuple[float, str]] = []
    root_cause: Incident | None = None
    ends: list[tuple[str, RankEnd]] = []  # each with its host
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
        record.ends = [(node.host, end) for node in nodes for end in _ends(node)]


def _ends(node: NodeSnapshot) -> list[RankEnd]:
    unseen = (RankEnd(rank, None, "was not seen to end", {}) for rank in node.ranks)
    return [
        replace(end, moments={step: node.on_heads_clock(at) for step, at in end.moments.items()})
        for end in node.status.ends or unseen
    ]
