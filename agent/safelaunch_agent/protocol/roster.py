"""Which nodes belong to the job, and which ranks each one gets."""

import re
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from safelaunch_agent.model.messages import NodeInfo, NodeStatus, Placement
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.phases import Stage
from safelaunch_agent.model.wording import numbered, some_of


@dataclass
class Member:
    status: NodeStatus
    heard: float
    placement: Placement | None = None
    hung_up: bool = False
    killed: bool = False  # its guard is cleaning up in the agent's place
    status_at: float = 0.0
    checked: bool = False  # it has passed the preflight

    def hear(self, status: NodeStatus, now: float) -> None:
        self.status, self.status_at, self.heard, self.hung_up = status, now, now, False

    def snapshot(self) -> NodeSnapshot:
        first = self.placement.first_rank if self.placement else 0
        ranks = range(first, first + self.node.ranks)
        return NodeSnapshot(
            self.node.host, ranks, self.current or NodeStatus(self.node), self.status_at
        )

    @property
    def node(self) -> NodeInfo:
        return self.status.node

    @property
    def stage(self) -> Stage:
        if self.placement is None:
            return Stage.CLEAR
        return self.status.stage if self.current else Stage.RUNNING

    @property
    def current(self) -> NodeStatus | None:
        """Its status, if that speaks of the attempt in which it was last placed."""
        current = self.placement and self.placement.attempt == self.status.attempt
        return self.status if current else None


class Roster:
    def __init__(self, head: NodeInfo) -> None:
        self._head = head
        self.members: dict[str, Member] = {}
        self._by_node_rank: dict[int, Member] = {}

    @property
    def placed(self) -> list[Member]:
        return [member for member in self.members.values() if member.placement]

    @property
    def spares(self) -> list[Member]:
        return [member for member in self.members.values() if not member.placement]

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
        node_rank = member.node.node_rank
        if node_rank is not None and self._by_node_rank.get(node_rank) is member:
            del self._by_node_rank[node_rank]

    def describe_missing(self) -> str:
        wanted = self._head.min_nodes
        if self._head.node_rank is not None:
            return numbered("node rank", set(range(wanted)) - set(self._by_node_rank))
        present = some_of(member.node.host for member in self.members.values())
        return f"{wanted - len(self.members)} of {wanted} nodes (here so far: {present})"

    def describe_unfinished(self) -> str:
        late = [member for member in self.placed if member.stage < Stage.CLEAR]
        busy = [member for member in late if member.status.unfinished]
        hosts = some_of(dict.fromkeys(member.node.host for member in busy or late))
        if busy:
            ranks = (rank for member in busy for rank in member.status.unfinished)
            return f"{numbered('rank', ranks)} on {hosts} to end"
        return f"{hosts} to clean up" if late else "the store to close"

    def choose(self) -> list[Member]:
        return sorted(self.members.values(), key=self._order)[: self._head.max_nodes]

    def all_checked(self) -> bool:
        return all(member.checked for member in self.choose())

    def place(self, job: Placement) -> None:
        """Give out consecutive rank blocks. `job` has the fields that all nodes share."""
        chosen = self.choose()
        role_sizes: Counter[str] = Counter()
        for member in chosen:
            role_sizes[member.node.role] += member.node.ranks
        given: Counter[str] = Counter()
        for node_rank, member in enumerate(chosen):
            role = member.node.role
            member.placement = replace(
                job,
                node_rank=node_rank,
                nodes=len(chosen),
                first_rank=given.total(),
                world_size=role_sizes.total(),
                first_role_rank=given[role],
                role_size=role_sizes[role],
            )
            given[role] += member.node.ranks

    def _order(self, member: Member) -> tuple[int, int, str]:
        """The head, then survivors as they stood, then newcomers by name."""
        node = member.node
        if node.node_rank is not None:
            return 0, node.node_rank, ""
        if node.id == self._head.id:
            return 0, 0, ""
        if member.placement:
            return 1, member.placement.node_rank, ""
        return 2, 0, re.sub(r"\d+", lambda digits: digits[0].zfill(12), node.sort_key)


def _size(node: NodeInfo) -> str:
    fixed = node.min_nodes == node.max_nodes
    return str(node.max_nodes) if fixed else f"{node.min_nodes}:{node.max_nodes}"
