"""What the coordinator needs of a diagnosis, which lies a layer above it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from safelaunch_agent.protocol.incidents import Incident
from safelaunch_agent.protocol.instructions import Say
from safelaunch_agent.protocol.messages import NodeStatus, Survey


@dataclass(frozen=True)
class Testimony:
    """One node's latest word on the present attempt."""

    host: str
    ranks: range
    status: NodeStatus
    heard: float

    def on_heads_clock(self, moment: float) -> float:
        """By how long before the status it was, so no two hosts' clocks are ever compared."""
        return self.heard - (self.status.clock - moment)


class Detective(Protocol):
    """One serves one attempt."""

    inquiring: bool
    survey: Survey | None

    @property
    def has_case(self) -> bool:
        """Whether it needs a review even though every rank makes progress."""

    def review(self, nodes: Sequence[Testimony], now: float) -> Say | Incident | None:
        """An incident ends the attempt."""

    def conclude(self) -> Say | None:
        """The attempt has succeeded, so a warning that still stands is taken back."""

    def explain(
        self, cause: Incident, known: Sequence[Incident], nodes: Sequence[Testimony], now: float
    ) -> Incident:
        """The root cause as it is to be reported, once every rank has ended."""
