"""Reads a saved report, and turns it into text or into a Chrome trace."""

import itertools
import json
from pathlib import Path

import msgspec

from safelaunch.ctl.client import ControlError
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.report import FORMAT_VERSION, AttemptReport, Line, Report
from safelaunch_agent.model.stacks import Frame, Stacks, ThreadStack, describe_stacks
from safelaunch_agent.model.wording import numbered

# What a rank does from each moment of its timeline to the next.
SPANS = {
    "started": "start",
    "initialising": "init",
    "initialised": "training",
    "returned": "threads and exit handlers",
    "arrived": "barrier",
    "released": "destroy",
    "destroyed": "exit",
}
STACKS_SHOWN = 6


class _Versioned(msgspec.Struct):
    format_version: int


def load(path: Path) -> Report:
    try:
        content = json.loads(path.read_bytes())
        version = msgspec.convert(content, _Versioned).format_version
        if version > FORMAT_VERSION:
            raise ControlError(f"{path} has format {version}, from a newer safelaunch; upgrade")
        return msgspec.convert(content, Report)
    except OSError as error:
        raise ControlError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise ControlError(f"{path} is no report of safelaunch: {error}") from None


def describe(report: Report) -> str:
    origin = report.origin
    lines = [f"{' '.join(origin.command)}", f"started {origin.started}, written on {origin.host}"]
    lines += [] if origin.whole_job else ["it has only that node's ranks"]
    for attempt in report.attempts:
        lines += _describe_attempt(attempt)
    lines += [f"slow: {each.in_full()}" for each in report.slow]
    lines.append(f"{report.outcome}, exit code {report.exit_code}")
    if cause := report.root_cause:
        where = cause.rank, tuple(cause.suspects), _frames(cause.frames)
        rest = tuple(cause.details), cause.affected, cause.advice
        incident = Incident(
            Cause.RANK_FAILED, cause.host, cause.what, report.exit_code, *where, *rest
        )
        lines.append(f"root cause: {incident.in_full()}")
    return "\n".join(lines)


def _describe_attempt(attempt: AttemptReport) -> list[str]:
    cause = f": {attempt.root_cause.summary}" if attempt.root_cause else ""
    lines = [f"attempt {attempt.number}{cause}"]
    lines += [f"  {each.time:9.1f} s  {each.event}" for each in attempt.timeline]
    ends: dict[str, list[int]] = {}
    for rank in attempt.ranks:
        ends.setdefault(rank.end, []).append(rank.rank)
    lines += [
        f"  {numbered('rank', ranks)}: {_of_each(end) if ranks[1:] else end}"
        for end, ranks in ends.items()
    ]
    stacks = [
        Stacks(
            tuple(each.ranks),
            tuple(ThreadStack(one.name, _frames(one.frames), one.handling) for one in each.threads),
        )
        for each in attempt.stacks
    ]
    return lines + (["  last stacks:", describe_stacks(stacks, STACKS_SHOWN)] if stacks else [])


def _of_each(end: str) -> str:
    return f"each {end}" if end.startswith(("was ", "exited ")) else end


def _frames(lines: list[Line]) -> tuple[Frame, ...]:
    return tuple(Frame(each.file, each.line, each.function, each.source) for each in lines)


def trace(report: Report) -> bytes:
    """The job is one process, each host another, and each rank a thread."""
    hosts = {"job": 0}
    threads = set()
    events: list[dict[str, object]] = []
    for attempt in report.attempts:
        for each in attempt.timeline:
            events.append(
                {"ph": "i", "s": "g", "name": each.event, "ts": each.time * 1e6, "pid": 0, "tid": 0}
            )
        for rank in attempt.ranks:
            pid = hosts.setdefault(f"node {rank.host}", len(hosts))
            threads.add((pid, rank.rank))
            for (moment, began), (_, ended) in itertools.pairwise(rank.timeline.items()):
                without_init = moment == "started" and "initialising" not in rank.timeline
                span = {
                    "name": "script" if without_init else SPANS.get(moment, moment),
                    "ph": "X",
                    "pid": pid,
                    "tid": rank.rank,
                }
                details = {"attempt": attempt.number, "end": rank.end}
                events.append(
                    {**span, "ts": began * 1e6, "dur": (ended - began) * 1e6, "args": details}
                )
    for host, pid in hosts.items():
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": host}})
    for pid, tid in sorted(threads):
        events.append(
            {
                "ph": "M",
                "name": "thread_name",
                "pid": pid,
                "tid": tid,
                "args": {"name": f"rank {tid}"},
            }
        )
    return json.dumps({"traceEvents": events}).encode()
