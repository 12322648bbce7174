"""Which nodes belong to the job, and which ranks each one gets."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import groupby

from msgspec.structs import replace

from safelaunch_agent.model import hostlist
from safelaunch_agent.model.messages import NodeInfo, NodeLayout, NodeStatus, Placement
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.phases import Stage
from safelaunch_agent.model.wording import numbered, some_of


@dataclass(eq=False, slots=True)
class Member:
    status: NodeStatus
    heard: float
    placement: Placement | None = None
    place: int | None = None  # the node rank that it is to keep
    hung_up: bool = False
    refused: bool = False  # and nothing listens at its agent's port
    killed: bool = False  # its guard is cleaning up in the agent's place
    leased: bool = False  # it knows of this attempt's lease
    status_at: float = 0.0
    checked: bool = False  # it has passed the preflight
    relieved_after: int = -1  # the last attempt after which a spare has taken its ranks
    # These two follow from the others. They are kept, since each tick reads them for every node.
    current: NodeStatus | None = None  # its status, if of the attempt in which it was last placed
    stage: Stage = Stage.CLEAR

    def hear(self, status: NodeStatus, now: float) -> None:
        self.status, self.status_at, self.heard, self.hung_up = status, now, now, False
        self.refused = False
        self._sum_up()

    def take(self, placement: Placement) -> None:
        self.placement, self.place = placement, placement.node_rank
        self._sum_up()

    def _sum_up(self) -> None:
        if self.placement:
            is_current = self.placement.attempt == self.status.attempt
            self.current = self.status if is_current else None
            self.stage = self.status.stage if is_current else Stage.RUNNING
            self.leased |= is_current and self.status.leased

    def snapshot(self) -> NodeSnapshot:
        first = self.placement.first_rank if self.placement else 0
        ranks = range(first, first + self.node.ranks)
        return NodeSnapshot(
            self.node.host, ranks, self.current or NodeStatus(self.node), self.status_at
        )

    @property
    def node(self) -> NodeInfo:
        return self.status.node


class Roster:
    def __init__(self, head: NodeInfo, head_has_ranks: bool = True) -> None:
        self._head = head
        self._rankless = None if head_has_ranks else head.id
        self.members: dict[str, Member] = {}
        self._by_node_rank: dict[int, Member] = {}
        self._placed: dict[str, Member] = {}

    @property
    def nodes(self) -> list[Member]:
        """The members that can run ranks."""
        return [member for node_id, member in self.members.items() if node_id != self._rankless]

    @property
    def size(self) -> int:
        return len(self.members) - (self._rankless in self.members)

    @property
    def placed(self) -> list[Member]:
        return list(self._placed.values())

    @property
    def has_spares(self) -> bool:
        return self.size > len(self._placed)

    @property
    def spares(self) -> list[Member]:
        return [member for member in self.nodes if not member.placement] if self.has_spares else []

    def conflict(self, node: NodeInfo) -> str | None:
        """Why the node cannot be part of this job, and what to do about it."""
        head = self._head
        if _size(node) != _size(head):
            return (
                f"was given --nnodes {_size(node)}, but the head, {head.host}, {_size(head)}; "
                "give every node the same value"
            )
        if (node.node_rank is None) != (head.node_rank is None):
            return (
                f"uses another --rdzv-backend than the head, {head.host}; "
                "give every node the same one"
            )
        if node.node_rank is not None and not 0 <= node.node_rank < head.max_nodes:
            return f"--node-rank {node.node_rank} is out of range; give 0 to {head.max_nodes - 1}"
        if node.node_rank is not None and node.node_rank in self._by_node_rank:
            return (
                f"--node-rank {node.node_rank} was given twice, here and on "
                f"{self._by_node_rank[node.node_rank].node.host}; "
                f"give each node its own, from 0 to {head.max_nodes - 1}"
            )
        return None

    def add(self, member: Member) -> None:
        self.members[member.node.id] = member
        if member.node.node_rank is not None:
            self._by_node_rank.setdefault(member.node.node_rank, member)

    def remove(self, member: Member) -> None:
        del self.members[member.node.id]
        self._placed.pop(member.node.id, None)
        node_rank = member.node.node_rank
        if node_rank is not None and self._by_node_rank.get(node_rank) is member:
            del self._by_node_rank[node_rank]

    def describe_missing(self) -> str:
        wanted = self._head.min_nodes
        if self._head.node_rank is not None:
            return numbered("node rank", set(range(wanted)) - set(self._by_node_rank))
        present = some_of(member.node.host for member in self.nodes)
        return f"{wanted - self.size} of {wanted} nodes (here so far: {present})"

    def describe_unfinished(self) -> str:
        late = [member for member in self.placed if member.stage < Stage.CLEAR]
        busy = [member for member in late if member.status.unfinished]
        hosts = some_of(dict.fromkeys(member.node.host for member in busy or late))
        if busy:
            ranks = (rank for member in busy for rank in member.status.unfinished)
            return f"{numbered('rank', ranks)} on {hosts} to end"
        return f"{hosts} to clean up" if late else "the store to close"

    def choose(self) -> list[Member]:
        """In the order of their node ranks."""
        chosen = sorted(self.nodes, key=self._order)[: self._head.max_nodes]
        return _keeping_places(chosen) if self._rankless else chosen

    def exchange(self, member: Member) -> Member:
        """It trades places with its neighbour, which is returned."""
        placed = sorted(self.placed, key=self._order)
        index = placed.index(member)
        other = placed[index - 1 if index else 1]
        member.place, other.place = other.place, member.place
        return other

    def relieve(self, member: Member) -> None:
        """It becomes a spare, and the last of them to be called on."""
        member.relieved_after, member.stage = member.status.attempt, Stage.CLEAR
        member.placement = member.place = member.current = None
        del self._placed[member.node.id]

    def all_checked(self) -> bool:
        return all(member.checked for member in self.choose())

    def layout(self) -> NodeLayout:
        nodes = [member.node for member in self.choose()]
        runs = ((ranks, len(list(run))) for ranks, run in groupby(node.ranks for node in nodes))
        counts = (f"{ranks}(x{length})" if length > 1 else str(ranks) for ranks, length in runs)
        return NodeLayout(hostlist.compress(node.name for node in nodes), ",".join(counts))

    def place(self, job: Placement) -> None:
        """Give out consecutive rank blocks. `job` has the fields that all nodes share."""
        chosen = self.choose()
        role_sizes: Counter[str] = Counter()
        for member in chosen:
            role_sizes[member.node.role] += member.node.ranks
        given: Counter[str] = Counter()
        for node_rank, member in enumerate(chosen):
            role = member.node.role
            placement = replace(
                job,
                node_rank=node_rank,
                nodes=len(chosen),
                first_rank=given.total(),
                world_size=role_sizes.total(),
                first_role_rank=given[role],
                role_size=role_sizes[role],
            )
            member.take(placement)
            given[role] += member.node.ranks
        self._placed = {key: member for key, member in self.members.items() if member.placement}

    def _order(self, member: Member) -> tuple[int, int, str]:
        """The head, then survivors as they stood, then newcomers by name."""
        node = member.node
        if node.node_rank is not None:
            return 0, node.node_rank, ""
        if node.id == self._head.id:
            return 0, 0, ""
        if member.place is not None:
            return 1, member.place, ""
        name = re.sub(r"\d+", lambda digits: digits[0].zfill(12), node.sort_key)
        return 2, member.relieved_after, name


def _keeping_places(members: list[Member]) -> list[Member]:
    """Newcomers fill the gaps, and so do the last nodes of a job that has shrunk."""
    keepers = {each.place: each for each in members if each.place in range(len(members))}
    others = (each for each in members if keepers.get(each.place) is not each)
    return [keepers.get(place) or next(others) for place in range(len(members))]


def _size(node: NodeInfo) -> str:
    fixed = node.min_nodes == node.max_nodes
    return str(node.max_nodes) if fixed else f"{node.min_nodes}:{node.max_nodes}"
