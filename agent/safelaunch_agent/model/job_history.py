"""What a SLURM job writes down, so that its history outlasts its restarts and requeues."""

import enum
from collections.abc import Iterable, Sequence

from msgspec import Struct, field

FORMAT_VERSION = 1


class Sign(enum.Enum):
    """What says, without any history, whose fault a failure is."""

    NONE = "none"
    HARDWARE = "hardware"
    OUTSIDE = "outside"
    FAILED_CHECK = "failed check"
    SCRIPT_BLAMES_NODE = "script blames node"
    SCRIPT_SAYS_STOP = "script says stop"


class Failure(Struct, frozen=True):
    """As much of one as it takes to tell a bad node from bad code."""

    error: str  # its kind and its line: equal for failures that are the same
    nodes: dict[str, int]  # those that failed by themselves, each with its node rank
    size: int  # how many nodes the attempt had
    progressed: bool  # since the failure before
    sign: Sign = Sign.NONE
    elapsed: float = 0.0  # seconds since the failure before, less any in SLURM's queue
    in_transport: bool = False  # of a collective, so the fault may lie at the other end
    # No rule needs these two, but format 1 has them.
    rank: int | None = None
    was_killed: bool = field(default=False, name="from_outside")


class Entry(Struct, frozen=True, kw_only=True, tag_field="entry", tag=True):
    format_version: int = FORMAT_VERSION
    time: float = 0.0  # by the writer's wall clock
    requeues: int = 0  # SLURM's count, which tells the allocations apart


class AllocationBegan(Entry, frozen=True):
    command: str
    batch_host: str


class AttemptBegan(Entry, frozen=True):
    checking: bool = False


class AttemptEnded(Entry, frozen=True):
    cause: str = ""
    cure: str = ""
    start_up: float = 0.0  # seconds until the last rank had joined its group
    detection: float = 0.0  # from the last progress until the failure was known
    stopping: float = 0.0  # from then until now
    failure: Failure | None = None
    step: int | None = None
    saved: bool = False  # a checkpoint was seen to change
    progressed: bool = False  # since the last failure, which may be this attempt's
    lost: float = 0.0  # seconds of training after the last checkpoint
    torn: list[str] = []  # what was left incomplete, in words


class NodesJudged(Entry, frozen=True):
    bad_nodes: dict[str, str]  # all of them, each with the reason


class FoundSlow(Entry, frozen=True):
    note: str


class Requeued(Entry, frozen=True):
    why: str
    detection: float = 0.0  # for an attempt that has no end of its own


class JobEnded(Entry, frozen=True):
    outcome: str
    exit_code: int


AnyEntry = (
    AllocationBegan | AttemptBegan | AttemptEnded | NodesJudged | FoundSlow | Requeued | JobEnded
)


def in_order(entries: Iterable[AnyEntry]) -> list[AnyEntry]:
    """Without what a head has written after others gave it up and had the job requeued."""
    ordered: list[AnyEntry] = []
    over = -1
    for entry in sorted(entries, key=lambda each: (each.requeues, each.time)):
        if entry.requeues > over:
            ordered.append(entry)
        if isinstance(entry, Requeued):
            over = entry.requeues
    return ordered


def since_last_end(entries: Sequence[AnyEntry]) -> Sequence[AnyEntry]:
    """A batch script may run one job after another."""
    ends = (n + 1 for n, each in enumerate(entries) if isinstance(each, JobEnded))
    return entries[max(ends, default=0) :]


def bad_nodes(entries: Iterable[AnyEntry]) -> dict[str, str]:
    judged = [each.bad_nodes for each in entries if isinstance(each, NodesJudged)]
    return dict(judged[-1]) if judged else {}


def allocations_that_saved(entries: Iterable[AnyEntry]) -> int:
    return len({each.requeues for each in entries if isinstance(each, AttemptEnded) and each.saved})
