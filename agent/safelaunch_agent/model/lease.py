"""A node's side of `head/fencing.py`: how much longer its ranks may live.

The head gives a node up some time after it last heard it. The agent knows when that was, but only
by its own clock, which stands still while the agent is frozen. The guard's clock does not. Both
stand still while SLURM suspends the job, as the head's does.
"""

import math
from collections import deque
from typing import TYPE_CHECKING

from safelaunch_agent.model.timeouts import TIME_TO_KILL

if TYPE_CHECKING:  # the messages would make the guard slower to start
    from safelaunch_agent.model.messages import Directive


class AgentsLease:
    def __init__(self, now: float) -> None:
        self.applies = False
        self.confirmed = now  # when the head last heard this node
        self._serial = 0

    def hear(self, directive: "Directive") -> None:
        if directive.last_heard is not None:
            self.confirmed = max(self.confirmed, directive.last_heard)
        if not directive.verdict and directive.serial >= self._serial:
            self._serial, self.applies = directive.serial, directive.leased

    def is_over(self, length: float, now: float) -> bool:
        return self.applies and now - self.confirmed > length


class GuardsLease:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, float]] = deque()  # the agent's clock, and the guard's
        self.applies = False
        self.end = math.inf

    def renew(
        self, agents_clock: float, confirmed: float, length: float | None, now: float
    ) -> None:
        self._readings.append((agents_clock, now))
        while len(self._readings) > 1 and self._readings[1][0] <= confirmed:
            self._readings.popleft()
        agents, guards = self._readings[0]
        self.applies, self.end = length is not None, math.inf
        if length is not None:
            # Later than an agent that is awake acts by itself, and earlier than the head goes on.
            self.end = guards + (confirmed - agents) + length + TIME_TO_KILL / 2
