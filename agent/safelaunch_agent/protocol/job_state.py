"""What the parts of the coordinator know in common."""

from dataclasses import dataclass, field

from safelaunch_agent.protocol.incidents import Cause, Incident, Verdict
from safelaunch_agent.protocol.instructions import CoordinatorInstruction
from safelaunch_agent.protocol.messages import NodeInfo, NodeStatus
from safelaunch_agent.protocol.phases import Check, Phase, Stage
from safelaunch_agent.protocol.roster import Roster
from safelaunch_agent.protocol.timeouts import Timeouts

PLANNED = (Cause.NODE_JOINED, Cause.NODE_LEFT, Cause.RESTART_REQUESTED)


@dataclass(frozen=True)
class Job:
    head: NodeInfo
    timeouts: Timeouts
    run_id: str
    listening_on: str
    store_port: int
    master_addr: str | None = None  # None takes the address by which the nodes reached the head
    max_restarts: int = 0
    check: Check = Check.NONE


@dataclass
class JobState:
    job: Job
    roster: Roster
    now: float
    phase: Phase = Phase.GATHERING
    attempt: int = -1
    checking: bool = False  # the attempt runs the check, and not the script
    restarts: int = 0
    incidents: dict[tuple[str, int | None, Cause], Incident] = field(default_factory=dict)
    stop_signal: int | None = None
    kill_now: bool = False
    signals: dict[int, int] = field(default_factory=dict)
    verdict: Verdict | None = None
    someone_is_still: bool = False  # some rank makes no progress
    has_news: bool = False  # a tick now would do more than keep time
    out: list[CoordinatorInstruction] = field(default_factory=list)

    def note(self, node: NodeInfo, cause: Cause, what: str) -> Incident:
        return self.incidents.setdefault((node.id, None, cause), Incident(cause, node.host, what))

    @property
    def restart_is_planned(self) -> bool:
        """Nothing has failed, so the ranks may save first."""
        first = next(iter(self.incidents.values()), None)
        return first is not None and first.cause in PLANNED and self.phase is not Phase.GATHERING

    def statuses(self) -> list[NodeStatus]:
        return [member.status for member in self.roster.placed if member.progress]

    def slowest_stage(self) -> Stage:
        return min((member.stage for member in self.roster.placed), default=Stage.CLEAR)

    def can_replace_nodes(self) -> bool:
        head = self.job.head
        has_spare = self.phase is not Phase.GATHERING and bool(self.roster.spares)
        return head.min_nodes < head.max_nodes or has_spare
