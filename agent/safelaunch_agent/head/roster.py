"""Which nodes belong to the job, which have left it, and which ranks each one gets."""

import re
from collections import Counter
from itertools import groupby

from msgspec.structs import replace

from safelaunch_agent.head.member import Member
from safelaunch_agent.head.terms import JobTerms
from safelaunch_agent.model import hostlist
from safelaunch_agent.model.incidents import Cause, Incident, Verdict
from safelaunch_agent.model.messages import NodeInfo, NodeLayout, NodeStatus, Placement
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.model.phases import Stage
from safelaunch_agent.model.wording import numbered, some_of


class Roster:
    def __init__(self, terms: JobTerms) -> None:
        self._terms = terms
        self._policy = terms.policy
        self.members: dict[str, Member] = {}  # by id, as are the next three
        self.leaving: set[str] = set()  # members that have had a stop signal
        self.departed: dict[str, Verdict] = {}  # with why each is out
        self.ever_placed: set[str] = set()
        self.absent = 0  # nodes that never came, and are no longer waited for
        self.last_loss: Incident | None = None  # since the last attempt began
        self.pace = Pace(terms.timeouts).grown_to(terms.policy.min_nodes)
        self._by_node_rank: dict[int, Member] = {}
        self._placed: dict[str, Member] = {}

    # Who is there

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def gone(self) -> int:
        return len(self.departed) + len(self.leaving) + self.absent

    @property
    def placed(self) -> list[Member]:
        return list(self._placed.values())

    @property
    def has_spares(self) -> bool:
        return self.size > len(self._placed)

    @property
    def spares(self) -> list[Member]:
        members = self.members.values() if self.has_spares else ()
        return [member for member in members if not member.placement]

    @property
    def statuses(self) -> list[NodeStatus]:
        """Of the placed nodes that have begun the attempt."""
        return [member.current for member in self._placed.values() if member.current]

    @property
    def slowest_stage(self) -> Stage:
        return min((member.stage for member in self._placed.values()), default=Stage.CLEAR)

    @property
    def all_left_in_order(self) -> bool:
        causes = (each.root_cause for each in self.departed.values())
        lost = any(each and each.cause is Cause.NODE_LOST for each in causes)
        return not lost and len(self.departed) >= (self._terms.agents or 0)

    def describe_missing(self) -> str:
        wanted = self._policy.min_nodes
        if self._terms.has_node_ranks:
            return numbered("node rank", set(range(wanted)) - set(self._by_node_rank))
        present = some_of(member.node.host for member in self.members.values())
        return f"{wanted - self.size} of {wanted} nodes (here so far: {present})"

    def describe_unfinished(self) -> str:
        late = [member for member in self.placed if member.stage < Stage.CLEAR]
        busy = [member for member in late if member.status.unfinished]
        held = [member for member in late if member.stage < Stage.REAPED]  # at the barrier
        hosts = some_of(dict.fromkeys(member.node.host for member in busy or held or late))
        if busy:
            ranks = (rank for member in busy for rank in member.status.unfinished)
            return f"{numbered('rank', ranks)} on {hosts} to end"
        if held:
            return f"the ranks on {hosts} to end"
        return f"{hosts} to clean up" if late else "the store to close"

    # Coming and going

    def conflict(self, node: NodeInfo) -> str | None:
        """Why the node cannot be part of this job, and what to do about it."""
        head, least, most = self._terms.host, self._policy.min_nodes, self._policy.max_nodes
        if (node.min_nodes, node.max_nodes) != (least, most):
            return (
                f"was given --nnodes {_size(node.min_nodes, node.max_nodes)}, "
                f"but the head, {head}, {_size(least, most)}; give every node the same value"
            )
        if (node.node_rank is not None) != self._terms.has_node_ranks:
            return (
                f"uses another --rdzv-backend than the head, {head}; give every node the same one"
            )
        if node.node_rank is not None and not 0 <= node.node_rank < most:
            return f"--node-rank {node.node_rank} is out of range; give 0 to {most - 1}"
        if node.node_rank is not None and node.node_rank in self._by_node_rank:
            return (
                f"--node-rank {node.node_rank} was given twice, here and on "
                f"{self._by_node_rank[node.node_rank].node.host}; "
                f"give each node its own, from 0 to {most - 1}"
            )
        return None

    def add(self, member: Member) -> None:
        self.members[member.node.id] = member
        self.pace = self.pace.grown_to(self.size)
        if member.node.node_rank is not None:
            self._by_node_rank.setdefault(member.node.node_rank, member)

    def note_leaving(self, member: Member) -> None:
        self.leaving.add(member.node.id)

    def note_absent(self, count: int) -> None:
        self.absent = count

    def note_loss(self, loss: Incident) -> None:
        """It is the job's root cause, should too few nodes be left."""
        self.last_loss = loss

    def remove(self, member: Member, verdict: Verdict) -> None:
        node = member.node
        del self.members[node.id]
        self._placed.pop(node.id, None)
        self.leaving.discard(node.id)
        self.departed[node.id] = verdict
        if node.node_rank is not None and self._by_node_rank.get(node.node_rank) is member:
            del self._by_node_rank[node.node_rank]

    # Places

    def choose(self) -> list[Member]:
        """Those for the next attempt, in the order of their node ranks."""
        chosen = sorted(self.members.values(), key=self._order)[: self._policy.max_nodes]
        return _keeping_places(chosen) if self._policy.recovers else chosen

    def all_checked(self) -> bool:
        return all(member.checked for member in self.choose())

    def exchange(self, member: Member) -> Member:
        """It trades places with its neighbour, which is returned."""
        placed = sorted(self.placed, key=self._order)
        index = placed.index(member)
        other = placed[index - 1 if index else 1]
        member.trade_places(other)
        return other

    def relieve(self, member: Member) -> None:
        """It becomes a spare, and the last of them to be called on."""
        member.become_spare()
        del self._placed[member.node.id]

    def place(self, attempt: int, restarts: int, checking: bool) -> None:
        """Gives out consecutive blocks of ranks."""
        terms, chosen = self._terms, self.choose()
        nodes = [member.node for member in chosen]
        reached_at = next(filter(None, (node.head_address for node in nodes)), None)
        role_sizes: Counter[str] = Counter()
        for node in nodes:
            role_sizes[node.role] += node.ranks
        shared = Placement(
            attempt,
            restarts,
            self._policy.max_restarts,
            terms.run_id,
            terms.master_addr or nodes[0].address or reached_at or "127.0.0.1",
            nodes[0].store_port,
            nodes=len(nodes),
            world_size=role_sizes.total(),
            checking=checking,
            head_address=reached_at,
            layout=_layout(nodes) if terms.tells_layout else None,
        )
        given: Counter[str] = Counter()
        for node_rank, member in enumerate(chosen):
            role = member.node.role
            placement = replace(
                shared,
                node_rank=node_rank,
                first_rank=given.total(),
                first_role_rank=given[role],
                role_size=role_sizes[role],
            )
            member.take(placement)
            given[role] += member.node.ranks
        self._placed = {key: member for key, member in self.members.items() if member.placement}
        self.ever_placed.update(self._placed)
        self.last_loss = None

    def _order(self, member: Member) -> tuple[int, int, str]:
        """The one beside the head, then survivors as they stood, then newcomers by name."""
        node = member.node
        if node.node_rank is not None:
            return 0, node.node_rank, ""
        if node.id == self._terms.beside:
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


def _layout(nodes: list[NodeInfo]) -> NodeLayout:
    runs = ((ranks, len(list(run))) for ranks, run in groupby(node.ranks for node in nodes))
    counts = (f"{ranks}(x{length})" if length > 1 else str(ranks) for ranks, length in runs)
    return NodeLayout(hostlist.compress(node.name for node in nodes), ",".join(counts))


def _size(least: int, most: int) -> str:
    return str(most) if least == most else f"{least}:{most}"
