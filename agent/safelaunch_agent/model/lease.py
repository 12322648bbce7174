"""Under `--recover`, how much longer a node's ranks may live, by the guard's clock.

The head gives a node up some time after it last heard it. The agent knows when that was, but only
by its own clock, which stands still while the agent is frozen. The guard's clock does not.
"""

from collections import deque

from safelaunch_agent.model.timeouts import TIME_TO_KILL, TIME_TO_RECONNECT


class Lease:
    def __init__(self, heartbeat_timeout: float) -> None:
        # Later than an agent that is awake acts by itself, and earlier than the head goes on.
        self._length = heartbeat_timeout + TIME_TO_RECONNECT + TIME_TO_KILL / 2
        self._readings: deque[tuple[float, float]] = deque()  # the agent's clock, and the guard's
        self.end = float("inf")

    def renew(self, agents_clock: float, confirmed: float, now: float) -> None:
        """`confirmed` is when the head last heard the agent, by the agent's clock."""
        self._readings.append((agents_clock, now))
        while len(self._readings) > 1 and self._readings[1][0] <= confirmed:
            self._readings.popleft()
        agents, guards = self._readings[0]
        self.end = guards + (confirmed - agents) + self._length
