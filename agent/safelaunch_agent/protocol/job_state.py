"""What the parts of the coordinator know in common."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from safelaunch_agent.diagnosis.failures.root_cause import root_cause
from safelaunch_agent.model.history import History
from safelaunch_agent.model.incidents import Cause, Incident, Verdict
from safelaunch_agent.model.instructions import Announce, CoordinatorInstruction
from safelaunch_agent.model.job_events import JobEvent
from safelaunch_agent.model.job_history import AnyEntry
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.model.messages import NodeInfo, NodeStatus
from safelaunch_agent.model.notices import Say
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.model.phases import Phase, Stage
from safelaunch_agent.model.reminder import Reminder
from safelaunch_agent.model.report import root_cause_of
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.protocol.roster import Member, Roster

PLANNED = (Cause.NODE_JOINED, Cause.NODE_LEFT, Cause.RESTART_REQUESTED)
HINTS = (Cause.LEFT_EARLY, Cause.MAY_HAVE_LEFT_EARLY)  # by themselves, they are no failure


@dataclass(frozen=True)
class RecoveryTerms:
    nodes: tuple[str, ...]  # all that are to have an agent
    batch_host: str
    no_requeue: str = ""  # why the job cannot be requeued
    past: Sequence[AnyEntry] = ()


@dataclass(frozen=True)
class JobTerms:
    """What is fixed for the whole job."""

    head: NodeInfo
    timeouts: Timeouts
    run_id: str
    listening_on: str
    store_port: int
    master_addr: str | None = None  # None takes the address by which the nodes reached the head
    max_restarts: int = 0
    check: Check = Check.NONE
    agents: int | None = None  # how many were started, if no other can ever join
    recovery: RecoveryTerms | None = None  # if so, the head has no ranks and no store
    tells_layout: bool = False
    writes_report: bool = False
    replaces_head: bool = False  # nodes that lose this head may meet again under another
    is_open: bool = False  # no secret keeps strangers out
    may_requeue: bool = False


@dataclass
class JobState:
    job: JobTerms
    roster: Roster
    now: float
    reminder: Reminder  # for the wait that the present phase is
    pace: Pace
    history: History = field(default_factory=History)
    phase: Phase = Phase.GATHERING
    attempt: int = -1
    checking: bool = False  # the attempt runs the check, and not the script
    restarts: int = 0  # those that count against --max-restarts
    # This attempt's, by node id, rank and cause, in the order in which they became known.
    incidents: dict[tuple[str, int | None, Cause], Incident] = field(default_factory=dict)
    departed: dict[str, Verdict] = field(default_factory=dict)  # by node id: why it is out
    insiders: set[str] = field(default_factory=set)  # nodes that have had a place, by id
    leaving: set[str] = field(default_factory=set)  # members that have had a stop signal
    losses: list[tuple[Member, Incident]] = field(default_factory=list)  # for --recover to take
    absent: set[str] = field(default_factory=set)  # nodes that --recover no longer waits for
    last_loss: Incident | None = None  # of a node, since the last attempt began
    cut: Incident | None = None  # the attempt's first; it counts only if nothing has failed
    past_ranks_end: float = -math.inf  # of those under a head that was lost
    stop_signal: int | None = None
    stop_may_come_until: float = -math.inf  # one node has had a signal that may be for all
    preemption_grace: float = 0.0
    leased: bool = False  # `Fencing` decides that
    kill_now: bool = False  # Ctrl-C has come twice, or another head may be about to start ranks
    signals: dict[int, int] = field(default_factory=dict)  # how many of each are for the ranks
    verdict: Verdict | None = None
    heads_verdict: Verdict | None = None  # the same unabridged, for --on-event
    # No node has the verdict meanwhile. If one left, srun might end the head before it is done.
    awaits_requeue: bool = False
    awaits_report: bool = False
    someone_is_still: bool = False  # some rank makes no progress
    has_news: bool = False  # a tick now would do more than keep time
    out: list[CoordinatorInstruction] = field(default_factory=list)

    def note(self, node: NodeInfo, cause: Cause, what: str) -> Incident:
        return self.incidents.setdefault((node.id, None, cause), Incident(cause, node.host, what))

    def trusts(self, node_id: str) -> bool:
        """Before the first attempt there is nothing to hide, and anybody could take a place."""
        return not self.job.is_open or self.attempt < 0 or node_id in self.insiders

    def root_cause(self) -> Incident | None:
        return root_cause(list(self.incidents.values()))

    @property
    def restart_is_planned(self) -> bool:
        """Nothing has failed, so the ranks may save first."""
        first = next((each for each in self.incidents.values() if each.cause not in HINTS), None)
        return first is not None and first.cause in PLANNED and self.phase is not Phase.GATHERING

    @property
    def withholds_verdict(self) -> bool:
        return self.awaits_requeue or self.awaits_report

    @property
    def stop_may_come(self) -> bool:
        return self.stop_signal is None and self.now < self.stop_may_come_until

    def statuses(self) -> list[NodeStatus]:
        return [member.current for member in self.roster.placed if member.current]

    def slowest_stage(self) -> Stage:
        return min((member.stage for member in self.roster.placed), default=Stage.CLEAR)

    @property
    def agents_left(self) -> float:
        """With all that were started and are yet to come; `math.inf` if any other may join."""
        agents, gone = self.job.agents, len(self.departed) + len(self.leaving) + len(self.absent)
        return math.inf if agents is None else agents - gone

    @property
    def is_short_for_good(self) -> bool:
        return self.agents_left < self.job.head.min_nodes

    @property
    def all_left_in_order(self) -> bool:
        causes = (each.root_cause for each in self.departed.values())
        lost = any(each and each.cause is Cause.NODE_LOST for each in causes)
        return not lost and len(self.departed) > (self.job.agents or 0)  # the head is one more

    def say(self, notice: Say | str) -> None:
        self.out.append(notice if isinstance(notice, Say) else Say(notice))
        self.history.note(str(notice).partition("\n")[0], self.now)

    def announce(
        self, event: str, text: str, cause: Incident | None = None, nodes: Iterable[str] = ()
    ) -> None:
        self.out.append(Announce(JobEvent(event, text, root_cause_of(cause), tuple(nodes))))

    def can_replace_nodes(self) -> bool:
        head = self.job.head
        has_spare = self.phase is not Phase.GATHERING and self.roster.has_spares
        return head.min_nodes < head.max_nodes or has_spare
