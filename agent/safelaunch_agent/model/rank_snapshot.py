"""What is known of a rank that makes no progress. The head's diagnosis rests on this alone."""

import enum

from msgspec import Struct

from safelaunch_agent.model.rank_messages import Section, UnusualInit
from safelaunch_agent.model.waits import RecorderProblem, Spans, Wait, WayOut


class Activity(enum.Enum):
    UNKNOWN = "not yet measured"
    WORKING = "working"
    IDLE = "idle"
    ON_GPU = "waiting for its GPU"  # it spins, but that is no work
    FROZEN = "stopped by a signal"
    IN_KERNEL = "stuck in the kernel"
    IN_DEBUGGER = "in a debugger"
    AT_BARRIER = "finished"
    ENDED = "ended"
    UNREACHABLE = "on a silent node"


FINISHED = (Activity.AT_BARRIER, Activity.ENDED)


class RankSnapshot(Struct, frozen=True, array_like=True, gc=False):
    """Its moments are on the node's own clock, so it stays the same while nothing happens."""

    rank: int
    activity: Activity = Activity.UNKNOWN
    progress_at: float = 0.0
    work_at: float = 0.0
    wait_at: float = 0.0
    waits: tuple[Wait, ...] = ()
    last_call: Wait | None = None
    in_wait: bool = False  # the main thread stands in a call that waits for them
    blocked: bool = False  # and no other thread could send what a peer wants
    sending: bool = False  # a socket holds bytes that its peer has not acknowledged
    timed_out: bool = False  # torch has given up on the wait
    aborted: bool = False  # the process died of SIGABRT, inside a collective
    enqueued: dict[str, int] = {}  # by group: how many collectives it has started
    group_rank: int | None = None  # its rank in the default group
    inits: int | None = None  # how many it has entered; None where we cannot see that
    unusual_init: UnusualInit | None = None
    initialised: bool = False
    returned: bool = False
    answers: bool = True  # False while something holds the GIL
    calls_heartbeat: bool = False
    step: int | None = None
    section: Section | None = None
    overdue: Section | None = None
    recorder_problem: RecorderProblem | None = None
    subgroups: dict[str, Spans] = {}  # as in `Evidence`
    way_out: WayOut | None = None
