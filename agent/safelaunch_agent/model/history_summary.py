"""A job's history as its user reads it: each attempt, the bad nodes, and where the time went."""

from collections.abc import Sequence
from itertools import pairwise

from safelaunch_agent.model.job_history import (
    AllocationBegan,
    AnyEntry,
    AttemptBegan,
    AttemptEnded,
    FoundSlow,
    JobEnded,
    NodesJudged,
    Requeued,
    bad_nodes,
)
from safelaunch_agent.model.wording import counted, duration, some_of

TRAINING, LOST, START_UP, DETECTION, RESTART, QUEUE = USES = (
    "training",
    "lost work",
    "start-up",
    "detection",
    "restart",
    "queue",
)


def time_spent(entries: Sequence[AnyEntry], now: float | None = None) -> dict[str, float]:
    """From the job's first start to its last entry; or to `now`, if it still runs."""
    spent = dict.fromkeys(USES, 0.0)
    timed: list[AnyEntry] = [
        each for each in entries if not isinstance(each, NodesJudged | FoundSlow)
    ]
    if now is not None:
        timed.append(JobEnded("", 0, time=now, requeues=timed[-1].requeues))
    for entry, following in pairwise(timed):
        if isinstance(entry, JobEnded) and entry.requeues == following.requeues:
            continue  # the batch script does something else
        left = max(following.time - entry.time, 0.0)
        parts: dict[str, float] = {}
        if isinstance(following, AttemptEnded):
            parts = {RESTART: following.stopping, START_UP: following.start_up}
        if isinstance(following, AttemptEnded | Requeued):
            parts[DETECTION] = following.detection
        if isinstance(following, AttemptEnded):
            parts[LOST] = following.lost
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
    # An end with a requeue after it was SLURM's doing, and not that of an earlier command.
    starts = (
        index
        for index, (entry, following) in enumerate(pairwise(entries), 1)
        if isinstance(entry, JobEnded) and entry.requeues == following.requeues
    )
    own = entries[max(starts, default=0) :]
    lines = [_headline(job, own, False), f"  time: {_describe_time(time_spent(own))}"]
    if bad := bad_nodes(entries):
        lines.append(f"  tell the administrators about {some_of(bad, 8)}")
    return "\n".join([*lines, f"  more: safelaunch-ctl report {job}"])


def in_full(job: str, entries: Sequence[AnyEntry], now: float | None = None) -> str:
    """`now` is given if the job still runs."""
    lines, attempt = [_headline(job, entries, now is not None)], -1
    for entry in entries:
        attempt += isinstance(entry, AttemptBegan)
        if text := _describe(entry, attempt):
            lines.append(f"  {duration(entry.time - entries[0].time):>12}  {text}")
        if isinstance(entry, AttemptEnded):
            lost = f"{duration(entry.lost)} of work was in no checkpoint, and is lost"
            notes = *entry.torn, lost if entry.lost else "", entry.cure
            lines += [f"  {'':>12}    {note}" for note in notes if note]
    if bad := bad_nodes(entries):
        lines.append("tell the administrators about:")
        lines += [f"  {node}: {why}" for node, why in bad.items()]
    return "\n".join([*lines, f"time: {_describe_time(time_spent(entries, now))}"])


def _describe(entry: AnyEntry, attempt: int) -> str:
    match entry:
        case AllocationBegan():
            return f"started on {entry.batch_host}: {entry.command}"
        case AttemptBegan():
            return f"attempt {attempt} began{', to check the nodes' * entry.checking}"
        case AttemptEnded():
            return f"attempt {attempt} {f'ended: {entry.cause}' if entry.cause else 'succeeded'}"
        case FoundSlow():
            return "slow: " + entry.note.replace("\n", "\n" + " " * 16)
        case Requeued():
            return f"requeued: {entry.why}"
        case JobEnded():
            return f"{entry.outcome}, exit code {entry.exit_code}"
    return ""


def _headline(job: str, entries: Sequence[AnyEntry], is_running: bool) -> str:
    match entries[-1]:
        case JobEnded(outcome=outcome):
            state = outcome
        case Requeued():
            state = "is requeued"
        case _:
            state = "is running" if is_running else "has no end on record"
    attempts = sum(isinstance(each, AttemptBegan) and not each.checking for each in entries)
    allocations = len({each.requeues for each in entries})
    after = f"{counted(attempts, 'attempt')} in {counted(allocations, 'allocation')}"
    return f"job {job} {state}, after {after}"


def _describe_time(spent: dict[str, float]) -> str:
    total = sum(spent.values()) or 1.0
    uses = (use for use in USES if use != LOST or spent[use])  # unknown without checkpoints
    return ", ".join(f"{use} {duration(spent[use])} ({spent[use] / total:.0%})" for use in uses)
