"""Decides when a node tells the head its status: at once on a change, and as the heartbeat."""

from msgspec.structs import replace

from safelaunch_agent.model.messages import NodeStatus
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.model.phases import Stage


class Statuses:
    def __init__(self, now: float) -> None:
        self._sent: NodeStatus | None = None
        self._sent_at = now
        self._serial = 0

    def due(self, status: NodeStatus, pace: Pace, probing: bool, now: float) -> NodeStatus | None:
        sent, since = self._sent, now - self._sent_at
        if pace.slack and not probing and _only_in_a_step(status, now - pace.longest_step):
            status = replace(status, still_ranks=())
        if status == sent and since < pace.interval:
            return None
        may_wait = since < pace.evidence_lag
        if sent and may_wait and replace(status, still_ranks=sent.still_ranks) == sent:
            return None
        self._serial += status != sent
        self._sent, self._sent_at = status, now
        return replace(status, serial=self._serial, clock=now)


def _only_in_a_step(status: NodeStatus, recently: float) -> bool:
    """Ranks stand still between any two collectives. A large job's head cannot hear it all."""
    return status.stage is Stage.RUNNING and all(
        each.progress_at > recently and not (each.waits or each.overdue)
        for each in status.still_ranks
    )
