"""Whether a node is still in touch with the head, in both directions."""

import math

from safelaunch_agent.model.lease import AgentsLease
from safelaunch_agent.model.messages import Directive
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.model.timeouts import TIME_TO_KILL


class HeadContact:
    def __init__(self, name: str | None, pace: Pace, now: float) -> None:
        self.name = name  # None beside the head, which such a node cannot lose
        self.pace = pace
        self.lease = AgentsLease(now)
        self._heard = now

    def hear(self, directive: Directive, now: float) -> None:
        self.name = self.name and (directive.head or self.name)
        self.pace = self.pace.grown_to(directive.pace_for)
        self._heard = now

    def silence(self, now: float) -> float:
        return now - self._heard

    def is_lost(self, now: float, impatient: bool = False) -> bool:
        pace = self.pace
        return pace.is_lost(self.silence(now), impatient) or self.lease.is_over(pace.lease, now)

    def time_until_leases_end(self, now: float) -> float:
        """Under a head that is dead, or that is cut off from etcd and so has its ranks killed."""
        longest = self.pace.interval + self.pace.lease + 3 * TIME_TO_KILL
        return max(longest - self.silence(now), 0.0) if longest < math.inf else 0.0
