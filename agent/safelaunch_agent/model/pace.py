"""How often nodes and head speak, and how long each may therefore be silent.

The beats of a large job are rarer, so that the head's steady work does not grow with the job.
"""

from dataclasses import dataclass

from safelaunch_agent.model.timeouts import IMPATIENT_SILENCE, TIME_TO_RECONNECT, Timeouts

BEATS_PER_SECOND = 2048  # from all nodes together
STEP = 256  # so that not each node that joins is news for all


@dataclass(frozen=True)
class Pace:
    timeouts: Timeouts
    nodes: int = 0  # in whole steps

    def grown_to(self, nodes: int) -> "Pace":
        """It never quickens again, since a node may not have heard of that."""
        nodes -= nodes % STEP
        return Pace(self.timeouts, nodes) if nodes > self.nodes else self

    @property
    def slack(self) -> float:
        """The seconds that the job's size adds between two beats. Four still fit into any limit."""
        timeouts = self.timeouts
        most = min(timeouts.heartbeat, timeouts.hang) / 4 - timeouts.beat_interval
        return max(min(self.nodes / BEATS_PER_SECOND, most), 0)

    @property
    def interval(self) -> float:
        return 0.9 * (self.timeouts.beat_interval + self.slack)

    @property
    def evidence_lag(self) -> float:
        """How long a node may keep to itself what has changed in its still ranks."""
        return self.slack / 4

    @property
    def longest_step(self) -> float:
        """Of ranks that stand still for less, and wait for nobody, the head would say nothing."""
        return min(self.timeouts.hang / 4, self.timeouts.hang_warning / 2, 30.0)

    @property
    def lease(self) -> float:
        """It counts from a status's sending, and that and its answer may each be a beat away."""
        return self.timeouts.heartbeat + TIME_TO_RECONNECT + 2 * self.interval

    def silence_limit(self, impatient: bool) -> float:
        limit = self.timeouts.heartbeat
        return min(limit, IMPATIENT_SILENCE + 2 * self.slack) if impatient else limit

    def is_lost(self, silence: float, impatient: bool) -> bool:
        return silence > self.silence_limit(impatient) + (0 if impatient else TIME_TO_RECONNECT)
