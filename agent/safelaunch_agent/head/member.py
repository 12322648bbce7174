"""What the head knows of one node."""

from dataclasses import dataclass

from safelaunch_agent.model.messages import NodeInfo, NodeStatus, Placement
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.phases import Stage
from safelaunch_agent.model.set_up import NodeFacts


@dataclass(eq=False, slots=True)
class Member:
    status: NodeStatus
    heard: float  # of it in any way, if only that it has hung up
    status_at: float = 0.0
    hung_up: bool = False
    refused: bool = False  # and nothing listens at its agent's port
    killed: bool = False  # its guard is cleaning up in the agent's place
    facts: NodeFacts | None = None

    placement: Placement | None = None
    place: int | None = None  # the node rank that it is to keep
    relieved_after: int = -1  # the last attempt after which a spare has taken its ranks
    leased: bool = False  # it knows of this attempt's lease
    checked: bool = False  # it has passed the preflight
    # These two follow from the others. They are kept, since each tick reads them for every node.
    current: NodeStatus | None = None  # its status, if of the attempt in which it was last placed
    stage: Stage = Stage.CLEAR

    @property
    def node(self) -> NodeInfo:
        return self.status.node

    def snapshot(self) -> NodeSnapshot:
        first = self.placement.first_rank if self.placement else 0
        ranks = range(first, first + self.node.ranks)
        status = self.current or NodeStatus(self.node)
        return NodeSnapshot(self.node.host, ranks, status, self.status_at, self.facts)

    def hear(self, status: NodeStatus, now: float) -> None:
        self.status, self.status_at, self.heard = status, now, now
        self.hung_up = self.refused = False
        self._sum_up()

    def hear_facts(self, facts: NodeFacts) -> None:
        self.facts = facts

    def hear_hang_up(self, now: float) -> None:
        self.hung_up, self.heard = not self.killed, now

    def hear_refusal(self) -> None:
        self.refused = self.hung_up  # unless it has been heard since

    def hear_guard(self, now: float) -> None:
        self.killed, self.hung_up, self.heard = True, False, now

    def take(self, placement: Placement) -> None:
        self.placement, self.place = placement, placement.node_rank
        self._sum_up()

    def assume_lease(self, leased: bool) -> None:
        """A node that hears of its place hears of the lease too, so it need not say so."""
        self.leased = leased

    def pass_check(self) -> None:
        self.checked = True

    def trade_places(self, other: "Member") -> None:
        self.place, other.place = other.place, self.place

    def become_spare(self) -> None:
        self.relieved_after, self.stage = self.status.attempt, Stage.CLEAR
        self.placement = self.place = self.current = None

    def _sum_up(self) -> None:
        if self.placement:
            is_current = self.placement.attempt == self.status.attempt
            self.current = self.status if is_current else None
            self.stage = self.status.stage if is_current else Stage.RUNNING
            self.leased |= is_current and self.status.leased
