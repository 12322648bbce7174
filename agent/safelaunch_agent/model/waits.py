"""What a rank waits for from other ranks: a collective, a send, a receive or an init."""

import enum
from collections.abc import Iterable

from msgspec import Struct

from safelaunch_agent.model.origins import Origin, Purpose

Spans = tuple[tuple[int, int, int], ...]  # the arguments of `range`, which keep a group small


class WaitKind(enum.Enum):
    COLLECTIVE = "collective"
    PEER = "peer"  # a send or a receive
    INIT = "init"
    UNKNOWN = "unknown"  # the stack shows a wait, but not for what


class RecorderProblem(enum.Enum):
    """Why torch's flight recorder is of no use. Each completes "the flight recorder ..."."""

    ABSENT = "is absent from this torch"
    OFF = "is off"
    BLOCKING_WAIT = "is not kept up under TORCH_NCCL_BLOCKING_WAIT"
    ON_ROCM = "is not read on ROCm in this torch"
    OTHER_BACKEND = "is read only for NCCL and gloo"
    OTHER_FORMAT = "cannot be read in this torch"
    IN_THE_MAKING = "cannot be read while a group or a graph is being made"
    RAISES = "raises an error when it is read"
    TOO_SLOW = "is too slow to answer"


class Escape(enum.Enum):
    """Each completes "the rank ..."."""

    THREAD = "has a thread at {place} that may end the wait"
    OTHER_WAIT = "may wait for something else at {place}"
    OUTLIVES_TIMEOUT = "is set up to outlive NCCL's timeout"
    EXCEPTHOOK = "has an excepthook that may choose its exit code"
    CATCHES = "may catch the timeout at {place}"
    WRAPPER = "runs beneath a command that may forgive its failure"


class WayOut(Struct, frozen=True, array_like=True, gc=False):
    """Why a rank's wait is no proof of a deadlock."""

    escape: Escape
    place: str = ""


class Wait(Struct, frozen=True, array_like=True, gc=False):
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
    thread: str = ""  # the name of the caller, if that is known and not the main thread
    origin: Origin | None = None  # where the recorder shows it

    @property
    def purpose(self) -> Purpose | None:
        return self.origin.purpose if self.origin else None


def is_conjecture(wait: Wait, recorder_problem: RecorderProblem | None) -> bool:
    """Counts alone may name a rank, but never end a job: in some torches they drift apart."""
    return not wait.recorded and recorder_problem is not None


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
