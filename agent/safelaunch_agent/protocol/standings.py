"""What is known of a rank that makes no progress. The head's diagnosis rests on this alone."""

import enum
from collections.abc import Iterable

from msgspec import Struct

Spans = tuple[tuple[int, int, int], ...]  # the arguments of `range`, which keep a group small


class WaitKind(enum.Enum):
    COLLECTIVE = "collective"
    PEER = "peer"  # a send or a receive
    INIT = "init"
    UNKNOWN = "unknown"  # the stack shows a wait, but not for what


class Wait(Struct, frozen=True):
    kind: WaitKind
    operation: str
    group: str | None = None  # the same on all its members, and on no other rank
    group_name: str = ""  # for people
    members: Spans = ()  # as the default group numbers them; empty for an init outside the job
    sequence: int = 0  # of the oldest collective that is pending; 0 where graphs spoil the count
    last_sequence: int = 0
    payload: str = ""
    payload_size: int | None = None  # in bytes, if all members must give the same
    peer: int | None = None  # as the default group numbers it
    timeout: float | None = None
    on_device: bool = False  # as NCCL's is: the rank may go on while it is pending
    queued: bool = False  # the GPU has not come to it
    recorded: bool = True  # if not, it is the latest one started, and may have ended long ago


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


class Section(Struct, frozen=True):
    name: str
    timeout: float | None  # None leaves it to --hang-timeout


class Standing(Struct, frozen=True, omit_defaults=True):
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
    seat: int | None = None  # its rank in the default group
    inits: int | None = None  # how many it has entered; None where we cannot see that
    initialised: bool = False
    returned: bool = False
    answers: bool = True  # False while something holds the GIL
    calls_heartbeat: bool = False
    step: int | None = None
    section: Section | None = None
    overdue: Section | None = None
    recorder_problem: str = ""
    way_out: str = ""  # why its wait proves nothing; it completes "the rank ..."


def is_conjecture(wait: Wait, recorder_problem: str) -> bool:
    """Counts alone may name a rank, but never end a job: in some torches they drift apart."""
    return not wait.recorded and bool(recorder_problem)


def to_spans(numbers: Iterable[int]) -> Spans:
    spans: list[range] = []
    for number in sorted(numbers):
        last = spans[-1] if spans else range(0)
        if len(last) == 1 or (last and number == last[-1] + last.step):
            spans[-1] = range(last.start, number + 1, number - last[-1])
        else:
            spans.append(range(number, number + 1))
    return tuple((span.start, span.stop, span.step) for span in spans)


def from_spans(spans: Spans, world_size: int) -> set[int]:
    ranges = (
        range(max(start, 0), min(stop, world_size), max(step, 1)) for start, stop, step in spans
    )
    return {number for each in ranges for number in each}
