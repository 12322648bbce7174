"""All that a job's size changes about its timing.

The beats of a large job are rarer, so that the head's steady work does not grow with the job. Each
wait for a node's word is longer by as much, and the head goes through all nodes less often.
"""

from dataclasses import dataclass

from safelaunch_agent.model.timeouts import (
    IMPATIENT_SILENCE,
    LONGEST_BEAT,
    TIME_FOR_STACKS,
    TIME_TO_RECONNECT,
    TIME_TO_SHOW,
    Timeouts,
)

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
    def _slack(self) -> float:
        """The seconds that the job's size adds between two beats. Four still fit into any limit."""
        timeouts = self.timeouts
        most = min(timeouts.heartbeat, timeouts.hang) / 4 - timeouts.beat_interval
        return max(min(self.nodes / BEATS_PER_SECOND, most), 0)

    @property
    def is_large(self) -> bool:
        """Then a node tells the head only what that is about to use."""
        return self._slack > 0

    # How often

    @property
    def interval(self) -> float:
        return 0.9 * (self.timeouts.beat_interval + self._slack)

    @property
    def evidence_lag(self) -> float:
        """How long a node may keep to itself what has changed in its still ranks."""
        return self._slack / 4

    @property
    def between_hang_reviews(self) -> float:
        return self.timeouts.beat_interval / 2.5 + self._slack

    @property
    def between_looks_for_silence(self) -> float:
        return self._slack / 8

    def rest_after_tick(self, took: float) -> float:
        """From its start. It goes through every node, so in a burst it must leave time to read."""
        return min(5 * took, LONGEST_BEAT / 4 + self.evidence_lag / 4)

    # How long

    @property
    def stale_after(self) -> float:
        """What a node has said of its ranks."""
        return TIME_TO_SHOW + 2 * self._slack

    @property
    def lost_together_within(self) -> float:
        """Nodes that were last heard within this time were lost for one reason."""
        return TIME_TO_SHOW + self._slack

    @property
    def time_for_stacks(self) -> float:
        return TIME_FOR_STACKS + LONGEST_BEAT + self._slack

    @property
    def time_for_ctl(self) -> float:
        """Beyond the time for which it has the ranks sampled."""
        return 2 * TIME_TO_SHOW + self._slack / 2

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
        return min(limit, IMPATIENT_SILENCE + 2 * self._slack) if impatient else limit

    def is_lost(self, silence: float, impatient: bool) -> bool:
        return silence > self.silence_limit(impatient) + (0 if impatient else TIME_TO_RECONNECT)
