"""What agents and the head tell each other.

Here and in the parts of these messages, what comes once for each rank is `array_like` and has
`gc=False`: the head of a large job decodes it faster, and its collector need not visit it.
"""

import enum
from typing import Annotated

from msgspec import Meta, Struct

from safelaunch_agent.model.ctl_messages import CtlQuery, CtlRequest, JobAnswer, NodeAnswer
from safelaunch_agent.model.gpus import Gpu
from safelaunch_agent.model.incidents import Incident, Verdict
from safelaunch_agent.model.origins import Purpose
from safelaunch_agent.model.outlook import Hold
from safelaunch_agent.model.phases import Phase, Stage
from safelaunch_agent.model.rank_snapshot import RankSnapshot
from safelaunch_agent.model.set_up import NodeFacts
from safelaunch_agent.model.shortages import Shortage
from safelaunch_agent.model.slowness import NodeTimes
from safelaunch_agent.model.stacks import Stacks
from safelaunch_agent.model.version import PROTOCOL_VERSION

EVERY_BARRIER = 2**31  # a rank that has exited keeps nobody waiting, at any barrier
MOST_RANKS_PER_NODE = 4096

Name = Annotated[str, Meta(max_length=300)]


class TurnedAway(Struct, frozen=True, tag=True):
    """From a node that the greeting has ruled out. Every version sends and reads this alike."""

    host: Name
    why: Name


class NodeInfo(Struct, frozen=True):
    id: Name  # random, and told to the head alone, so it proves who speaks
    job_id: str
    host: Name
    min_nodes: int
    max_nodes: int
    ranks: Annotated[int, Meta(ge=1, le=MOST_RANKS_PER_NODE)]
    role: str = "default"
    node_rank: int | None = None  # None leaves the place to the head
    sort_key: str = ""
    head_address: str | None = None  # how this node reached the head, unless by loopback
    version: int = PROTOCOL_VERSION
    past_restarts: int = 0  # under a head that was lost
    slurm_name: Name = ""  # under --recover and --per-task
    address: Name | None = None  # its own end of the way to the head, unless that is loopback
    held_port: int = 0  # open for as long as the agent lives; 0 beside the head
    store_port: int = 0  # 0 unless it may have to host the store
    past_ranks_last: float = 0.0  # seconds for which ranks may still run under a head that was lost

    @property
    def name(self) -> str:
        return self.slurm_name or self.host


class NodeLayout(Struct, frozen=True):
    """An attempt's nodes, in the order of their ranks, and in SLURM's notation."""

    nodes: str
    tasks_per_node: str


class Placement(Struct, frozen=True):
    """One node's part in one attempt."""

    attempt: int
    restarts: int
    max_restarts: int
    run_id: str
    master_addr: str
    master_port: int
    node_rank: int = 0
    nodes: int = 1
    first_rank: int = 0
    world_size: int = 1
    first_role_rank: int = 0
    role_size: int = 1
    checking: bool = False  # the ranks run the preflight check, and not the script
    head_address: str | None = None  # None while every node is on the head's machine
    layout: NodeLayout | None = None  # under --per-task, if the nodes may differ from the step's


class Demand(Struct, frozen=True):
    """Something that a rank is waiting to get from its peers."""

    rank: int
    operation: str
    group: str | None = None  # None where the flight recorder does not show the wait
    sequence: int = 0
    peer: int | None = None  # None where it could be any
    stuck: bool = False  # the rank does nothing else in the meantime
    purpose: Purpose | None = None


class Interruption(enum.IntEnum):
    """How much of a rank's life a signal has cut off."""

    NONE = 0
    AFTER_SCRIPT = 1  # Python drops the script's handlers before it frees its objects
    IN_SCRIPT = 2
    KILLED = 3


class RankEnd(Struct, frozen=True, array_like=True, gc=False):
    rank: int
    returncode: int | None
    how: str
    moments: dict[str, float]  # when it reached each step of its life, on the node's clock
    heeded_warning: bool = False
    last_progress: float | None = None  # on the same clock; None if none was ever seen
    step: int | None = None
    interruption: Interruption = Interruption.NONE
    cut_save: tuple[str, ...] | None = None  # we stopped it in a save, of these files if known
    has_work_left: bool = False  # a callback of ours has ended its script
    made_no_step: bool = False  # its first `stop_requested()` was true


class LeftFile(Struct, frozen=True):
    name: str
    size: int  # in bytes


class StackRequest(Struct, frozen=True):
    """A request for every rank's stacks."""

    number: int
    fatal: bool = False  # the ranks are about to be ended, so the look may disturb them


class LimitWarning(Struct, frozen=True):
    """Of the time limit. It stands until each rank has had it, in whichever attempt."""

    number: int  # a limit that has grown brings another
    signal: int


class NodeStatus(Struct, frozen=True, tag=True, omit_defaults=True):
    node: NodeInfo
    serial: int = 0
    clock: float = 0.0  # only ever compared with moments from the same node
    attempt: int = -1
    stage: Stage = Stage.CLEAR
    barrier: int = 0  # the last barrier that all of the node's ranks have reached
    cleared: int = 0  # and the last that none lags behind, inside an operation; only if asked
    asks_who_lags: bool = False  # a rank with more to run has been held at a barrier for a while
    unfinished: tuple[int, ...] = ()  # the ranks that others may be waiting for
    finishing: bool = False  # some rank is at a barrier, or past its last line and still alive
    demands: tuple[Demand, ...] = ()
    hold: Hold = Hold.NOTHING
    asleep_until: int = 0  # by `clock`: when the sleeps in its finished ranks have run out
    cut: Incident | None = None  # it stops nobody, but the job can no longer succeed
    incidents: tuple[Incident, ...] = ()
    stop_signal: Annotated[int, Meta(ge=1, le=64)] | None = None
    stopped_by_ctl: bool = False
    kill_now: bool = False
    signals: dict[int, int] = {}  # how many of each it has passed to its ranks
    warned: bool = False  # one of them has had SIGUSR1, or the time limit's warning
    heeds_warning: bool = False  # one of them will end by itself on the latter
    saving: bool | None = None  # some rank is; None until a stop with no failure has looked
    furthest_call: int | None = None  # of `stop_requested()`, once its ranks hold still
    still_ranks: tuple[RankSnapshot, ...] = ()
    stacks_taken: int = 0  # the `StackRequest` that `stacks` answers
    stacks: tuple[Stacks, ...] = ()
    ends: tuple[RankEnd, ...] = ()  # once the node is clear
    gpus: tuple[Gpu, ...] = ()  # likewise, after a failure
    left_in_shm: tuple[LeftFile, ...] = ()  # likewise
    shortages: tuple[Shortage, ...] = ()  # likewise
    leased: bool = False  # it has heard that a lease applies
    hosts_store: bool = False  # until it has closed
    unfit: Incident | None = None  # what has been found on a spare
    facts: NodeFacts | None = None  # only when they are news


class AgentKilled(Struct, frozen=True, tag=True):
    """From the guard of a killed agent: again and again from its death until the node is clear."""

    node_id: str
    clear: bool


class Directive(Struct, frozen=True, tag=True, omit_defaults=True):
    phase: Phase
    serial: int = 0
    attempt: int = -1
    placement: Placement | None = None  # None for a spare
    succeeded: bool = False  # every rank of the attempt has
    script_follows: bool = False  # after a check or a pause, so a success need not be the job's
    barrier: int = 0  # the last barrier that every rank of the job has reached
    cleared: int = 0  # and the last that none lags behind, inside an operation
    asks_who_lags: bool = False  # for `cleared`, which costs a status from every node
    finishing: bool = False
    demands: tuple[Demand, ...] = ()
    overdue: bool = False  # finished ranks have idled for long enough to be reported
    dismissals: int = 0  # how often they have idled past their limit
    cut: Incident | None = None  # the verdict in place of a success
    stop_signal: int | None = None  # None while nobody has asked for the job to stop
    is_planned: bool = False  # the attempt is stopped with no failure or signal, so ranks may save
    saving: bool | None = None  # some node is; None until all have said
    warning: LimitWarning | None = None
    preemption_grace: float = 0.0
    kill_now: bool = False
    signals: dict[int, int] = {}
    wants_stop: bool = False
    stop_call: int | None = None  # from which on `stop_requested()` is true
    probing: bool = False  # some rank has waited for long, so all are to say where they stand
    stack_request: StackRequest | None = None
    verdict: Verdict | None = None
    pace_for: int = 0  # the `nodes` of the job's `Pace`
    leased: bool = False  # see `head/fencing.py`
    last_heard: float | None = None  # the `clock` of this node's latest status
    head: str = ""  # its name, which the greeting does not tell


Upward = NodeStatus | AgentKilled | TurnedAway | CtlRequest | NodeAnswer | NodeTimes
Downward = Directive | CtlQuery | JobAnswer
