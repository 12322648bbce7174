"""A job's history as its user reads it: each attempt, the bad nodes, and where the time went."""

from collections.abc import Sequence
from itertools import pairwise

from safelaunch_agent.model.job_history import (
    AllocationBegan,
    AnyEntry,
    AttemptBegan,
    AttemptEnded,
    JobEnded,
    NodesJudged,
    Requeued,
    bad_nodes,
)
from safelaunch_agent.model.wording import counted, duration, some_of

TRAINING, START_UP, DETECTION, RESTART, QUEUE = USES = (
    "training",
    "start-up",
    "detection",
    "restart",
    "queue",
)


def time_spent(entries: Sequence[AnyEntry]) -> dict[str, float]:
    """From the job's first start to its last entry."""
    spent = dict.fromkeys(USES, 0.0)
    for entry, following in pairwise(each for each in entries if not isinstance(each, NodesJudged)):
        left = max(following.time - entry.time, 0.0)
        parts: dict[str, float] = {}
        if isinstance(following, AttemptEnded):
            parts = {RESTART: following.stopping, START_UP: following.start_up}
        if isinstance(following, AttemptEnded | Requeued):
            parts[DETECTION] = following.detection
        for use, seconds in parts.items():
            spent[use] += min(seconds, left)
            left -= min(seconds, left)
        spent[_use_after(entry, following)] += left
    return spent


def _use_after(entry: AnyEntry, following: AnyEntry) -> str:
    if isinstance(following, AllocationBegan):
        return QUEUE
    if isinstance(entry, AttemptBegan):
        return START_UP if entry.checking else TRAINING
    if isinstance(entry, AttemptEnded):
        return RESTART if entry.cause else START_UP
    return START_UP


def in_brief(job: str, entries: Sequence[AnyEntry]) -> str:
    lines = [_headline(job, entries), f"  time: {_describe_time(entries)}"]
    if bad := bad_nodes(entries):
        lines.append(f"  tell the administrators about {some_of(bad, 8)}")
    return "\n".join([*lines, f"  more: safelaunch-ctl report {job}"])


def in_full(job: str, entries: Sequence[AnyEntry]) -> str:
    lines, attempt = [_headline(job, entries)], -1
    for entry in entries:
        attempt += isinstance(entry, AttemptBegan)
        if text := _describe(entry, attempt):
            lines.append(f"  {duration(entry.time - entries[0].time):>12}  {text}")
        if isinstance(entry, AttemptEnded) and entry.cure:
            lines.append(f"  {'':>12}    {entry.cure}")
    if bad := bad_nodes(entries):
        lines.append("tell the administrators about:")
        lines += [f"  {node}: {why}" for node, why in bad.items()]
    return "\n".join([*lines, f"time: {_describe_time(entries)}"])


def _describe(entry: AnyEntry, attempt: int) -> str:
    match entry:
        case AllocationBegan():
            return f"started on {entry.batch_host}: {entry.command}"
        case AttemptBegan():
            return f"attempt {attempt} began{', to check the nodes' * entry.checking}"
        case AttemptEnded():
            return f"attempt {attempt} {f'ended: {entry.cause}' if entry.cause else 'succeeded'}"
        case Requeued():
            return f"requeued: {entry.why}"
        case JobEnded():
            return f"{entry.outcome}, exit code {entry.exit_code}"
    return ""


def _headline(job: str, entries: Sequence[AnyEntry]) -> str:
    last = entries[-1]
    state = last.outcome if isinstance(last, JobEnded) else "has no end on record"
    attempts = sum(isinstance(each, AttemptBegan) for each in entries)
    allocations = len({each.requeues for each in entries})
    return (
        f"job {job} {'is requeued' if isinstance(last, Requeued) else state}, "
        f"after {counted(attempts, 'attempt')} in {counted(allocations, 'allocation')}"
    )


def _describe_time(entries: Sequence[AnyEntry]) -> str:
    spent = time_spent(entries)
    total = sum(spent.values()) or 1.0
    return ", ".join(f"{use} {duration(spent[use])} ({spent[use] / total:.0%})" for use in USES)
