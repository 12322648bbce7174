"""The JSON report and `--on-event`'s events. Their formats are public, so they borrow no type."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from safelaunch_agent.model.history import AttemptRecord, NodeEnds
from safelaunch_agent.model.incidents import Incident, Verdict
from safelaunch_agent.model.stacks import Frame

FORMAT_VERSION = 1


class Line(Struct):
    file: str
    line: int
    function: str
    source: str


class RootCause(Struct):
    kind: str
    summary: str
    rank: int | None
    suspects: list[int]
    host: str
    what: str
    frames: list[Line]
    details: list[str]
    affected: str
    advice: str


class SlowNote(Struct):
    kind: str
    summary: str
    cost: float  # a share of the job's time
    ranks: list[int]
    hosts: list[str]
    line: Line | None
    details: list[str]
    advice: str
    attempt: int

    def in_full(self) -> str:
        advice = [f"try: {self.advice}"] if self.advice else []
        return "\n  ".join([self.summary, *self.details, *advice])


class TimelineEvent(Struct):
    time: float
    event: str


class RankReport(Struct):
    rank: int
    host: str
    returncode: int | None
    end: str
    timeline: dict[str, float]


class ThreadReport(Struct):
    name: str
    handling: str | None
    frames: list[Line]


class StackReport(Struct):
    ranks: list[int]
    threads: list[ThreadReport]


class AttemptReport(Struct):
    number: int
    root_cause: RootCause | None
    timeline: list[TimelineEvent]
    ranks: list[RankReport]
    stacks: list[StackReport]


class Launch(Struct):
    job: str  # new for each launch, and the same on all its nodes
    host: str
    whole_job: bool  # False if it comes from another node than the head, and has only its ranks
    started: str
    command: list[str]


class Report(Struct):
    format_version: int
    outcome: str
    exit_code: int
    origin: Launch  # near the start, where another node looks for it
    root_cause: RootCause | None
    attempts: list[AttemptReport]
    slow: list[SlowNote] = []


def build(verdict: Verdict, attempts: Sequence[AttemptRecord], origin: Launch) -> Report:
    """The attempts' `ranks` are left to `ranks_of`, so that the caller can pause between nodes."""
    cause, records = root_cause_of(verdict.root_cause), list(map(_attempt, attempts))
    return Report(FORMAT_VERSION, verdict.outcome, verdict.exit_code, origin, cause, records)


def ranks_of(node: NodeEnds) -> list[RankReport]:
    return [
        RankReport(
            end.rank, node.host, end.returncode, end.how, _rounded(end.moments, node.clock_offset)
        )
        for end in node.ranks
    ]


def encode(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n"


def _attempt(record: AttemptRecord) -> AttemptReport:
    return AttemptReport(
        record.number,
        root_cause_of(record.root_cause),
        [TimelineEvent(round(time, 3), event) for time, event in record.timeline],
        [],
        [
            StackReport(
                list(stacks.ranks),
                [
                    ThreadReport(each.title, each.handling, _lines(each.frames))
                    for each in stacks.threads
                ],
            )
            for stacks in record.stacks
        ],
    )


def root_cause_of(cause: Incident | None) -> RootCause | None:
    if cause is None:
        return None
    return RootCause(
        cause.cause.value,
        str(cause),
        cause.rank,
        list(cause.suspects),
        cause.host,
        cause.what,
        _lines(cause.frames),
        list(cause.details),
        cause.affected,
        cause.advice,
    )


def _lines(frames: Sequence[Frame]) -> list[Line]:
    return [Line(frame.file, frame.line, frame.function, frame.source) for frame in frames]


def _rounded(moments: dict[str, float], offset: float) -> dict[str, float]:
    in_order = sorted(moments, key=moments.__getitem__)
    # `round(time, 3)` goes by way of text, and took most of a large report's time.
    return {step: round(1000 * (moments[step] + offset)) / 1000 for step in in_order}


class JobEvent(Struct, frozen=True):
    event: str  # hang, slow, failure, swap, requeue or end
    text: str
    root_cause: RootCause | None = None
    nodes: tuple[str, ...] = ()  # those that the job goes on without
    exit_code: int | None = None
    job: str = ""
    time: float = 0.0
    slow: SlowNote | None = None
