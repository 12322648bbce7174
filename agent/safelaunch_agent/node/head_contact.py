"""A node's contact with the head: whether it still has any, and what it tells when."""

import math

from msgspec.structs import replace

from safelaunch_agent.model.lease import AgentsLease
from safelaunch_agent.model.messages import Directive, NodeStatus
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.model.phases import Phase, Stage
from safelaunch_agent.model.rank_snapshot import Activity, RankSnapshot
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


class Statuses:
    """A status is sent at once on a change, and otherwise as the heartbeat."""

    def __init__(self, now: float) -> None:
        self._sent: NodeStatus | None = None
        self._sent_at = now
        self._serial = 0

    def due(self, status: NodeStatus, pace: Pace, now: float) -> NodeStatus | None:
        sent = self._sent
        if sent and now - self._sent_at < _may_wait(status, sent, pace):
            return None
        self._serial += status != sent
        self._sent, self._sent_at = status, now
        return replace(status, serial=self._serial, clock=now)


def _may_wait(status: NodeStatus, sent: NodeStatus, pace: Pace) -> float:
    if status == sent:
        return pace.interval
    if not pace.is_large or replace(status, still_ranks=sent.still_ranks) != sent:
        return 0
    work_on = _but_for_work(status.still_ranks) == _but_for_work(sent.still_ranks)
    return pace.interval if work_on else pace.evidence_lag


def _but_for_work(ranks: tuple[RankSnapshot, ...]) -> list[RankSnapshot]:
    """That a rank still works is no news. When it stops, its activity changes."""
    return [
        replace(each, work_at=0) if each.activity is Activity.WORKING else each for each in ranks
    ]


def shorten(
    status: NodeStatus, directive: Directive, pace: Pace, stopping: bool, now: float
) -> NodeStatus:
    """Leaves out of a large job's status what the head has no use for yet."""
    if not pace.is_large:
        return status
    if not (directive.finishing or status.finishing):  # they are for finished ranks
        status = replace(status, demands=())
    if stopping:  # the post-mortem begins when all nodes are clear
        is_early = directive.phase is Phase.STOPPING and status.stage < Stage.CLEAR
        return replace(status, still_ranks=(), stacks=()) if is_early else status
    may_hang = directive.probing or not _only_in_a_step(status, now - pace.longest_step)
    is_wanted = directive.phase is Phase.RUNNING and may_hang
    return status if is_wanted else replace(status, still_ranks=())


def _only_in_a_step(status: NodeStatus, recently: float) -> bool:
    """Ranks stand still between any two collectives, and after the last."""
    return all(
        each.progress_at > recently and not (each.waits or each.overdue)
        for each in status.still_ranks
    )
