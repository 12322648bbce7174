"""Completes the root cause once all ranks have ended: the true culprit, its victims, the cure."""

import signal
from collections.abc import Sequence

from msgspec.structs import replace

from safelaunch_agent.diagnosis.failures import gpu_health
from safelaunch_agent.diagnosis.failures.root_cause import CONSEQUENCES
from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.diagnosis.hangs.shared_waits import SharedWait
from safelaunch_agent.diagnosis.hangs.stall_wording import ADVICE, incident_of
from safelaunch_agent.diagnosis.hangs.stalls import find_stalls, judge_alone
from safelaunch_agent.model import gpu_faults
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.rank_snapshot import Activity
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.waits import Wait, from_spans
from safelaunch_agent.model.wording import numbered

CURES = {
    Cause.OUT_OF_MEMORY: "ask for more memory (--mem), or use fewer loader workers or ranks",
    Cause.NODE_LOST: ADVICE[Activity.UNREACHABLE],
    Cause.NODE_BROKEN: "exclude this node, and tell its administrator",
    Cause.STORE_DIED: "check the head's memory and its dmesg; --max-restarts rides this out",
    Cause.LEFT_EARLY: ADVICE[Activity.ENDED],
    Cause.LOST_PEER: "no rank failed by itself, so check the network between the nodes",
    Cause.TIMED_OUT: "check the network, or raise the group's timeout",
}
SIGNAL_CURES = {
    signal.SIGKILL: "no cgroup counted a memory kill; look in the node's dmesg for who sent it",
    signal.SIGSEGV: "suspect the native code that this line calls; `ulimit -c` keeps a core",
    **dict.fromkeys(
        (signal.SIGUSR1, signal.SIGUSR2),
        "give the script a handler: safelaunch passes this signal on",
    ),
    signal.SIGBUS: "check that /dev/shm is not full, and that no mapped file has shrunk",
    signal.SIGABRT: "native code has given up: start from what it printed last on this rank",
}
GENERAL_CURE = "start from the output of this rank"
IF_TRANSIENT = "; if the fault is transient, add --max-restarts"


def explain(
    cause: Incident,
    known: Sequence[Incident],
    nodes: Sequence[NodeSnapshot],
    now: float,
    has_restarts: bool = False,
) -> Incident:
    if cause.cause is Cause.SIGNAL:
        return replace(cause, what=f"{cause.what}; {_describe_stop(nodes)}")
    if cause.cause is Cause.BAD_INPUT:
        return cause
    found = cause if cause.cause is Cause.HANG else _look_deeper(cause, known, nodes, now)
    if found.advice == GENERAL_CURE and not has_restarts:
        found = replace(found, advice=GENERAL_CURE + IF_TRANSIENT)
    return gpu_health.add_to(found, nodes)


def _look_deeper(
    cause: Incident, known: Sequence[Incident], nodes: Sequence[NodeSnapshot], now: float
) -> Incident:
    job = JobSnapshot(nodes, now)
    job.add_last_frames(known)
    if deeper := _blame_for_timeout(cause, job) or _blame_for_abort(cause, job):
        return replace(deeper, exit_code=cause.exit_code)
    struck = SIGNAL_CURES.get(cause.exit_code - 128)  # type: ignore[call-overload]
    for_gpu = gpu_faults.cure_for("\n".join((cause.what, *cause.details)))
    general = GENERAL_CURE if cause.rank is not None else ""
    return replace(
        cause,
        frames=cause.frames or _last_place(cause.rank, job),
        affected=_describe_victims(cause, known, nodes),
        advice=cause.advice or for_gpu or CURES.get(cause.cause) or struck or general,
    )


def _last_place(rank: int | None, job: JobSnapshot) -> tuple[Frame, ...]:
    """Once its script has returned, a rank's stack shows only the interpreter's way out."""
    return () if rank is None or job.rank(rank).returned else job.frames(rank)


def _blame_for_timeout(cause: Incident, job: JobSnapshot) -> Incident | None:
    """The rank that torch gave up on, rather than the one on which it gave up."""
    impatient = {rank for rank, each in job.ranks.items() if each.timed_out}
    if cause.cause not in CONSEQUENCES and cause.rank not in impatient:
        return None
    for stall in find_stalls(job):
        if ranks := stall.waiters & impatient:
            return incident_of(stall, job, f"torch's timeout fired on {numbered('rank', ranks)}")
    return None


def _blame_for_abort(cause: Incident, job: JobSnapshot) -> Incident | None:
    """gloo aborts a rank that is sent more than it expects, so that rank can tell us nothing."""
    aborted = [rank for rank, each in job.ranks.items() if each.aborted]
    calls = {
        rank: each.last_call
        for rank, each in job.ranks.items()
        if each.last_call and each.last_call.payload_size
        if not each.aborted and cause.rank in from_spans(each.last_call.members, job.world_size)
    }
    if cause.rank not in aborted or not calls:
        return None
    # The collective is the one whose sizes differ, or else the one that most have reached.
    rivals: dict[object, dict[int, Wait]] = {}
    for rank, wait in calls.items():
        rivals.setdefault((wait.group, wait.sequence), {})[rank] = wait
    present = max(rivals.values(), key=lambda waits: (len(_sizes(waits)), len(waits)))
    assumed = min(present.values(), key=lambda wait: wait.payload_size or 0)
    if len(_sizes(present)) == 1:
        assumed = replace(assumed, payload="less, it seems", payload_size=0)
    present |= dict.fromkeys(aborted, assumed)
    why = f"gloo aborted {numbered('rank', aborted)}, as it does when the sizes differ"
    found = incident_of(judge_alone(SharedWait(assumed, present), job), job, why)
    return replace(found, frames=found.frames or cause.frames)


def _sizes(waits: dict[int, Wait]) -> set[int | None]:
    return {wait.payload_size for wait in waits.values()}


def _describe_victims(
    cause: Incident, known: Sequence[Incident], nodes: Sequence[NodeSnapshot]
) -> str:
    others = {each.rank: each for each in known if each.rank not in (None, cause.rank)}
    cut_off = {rank: each for rank, each in others.items() if each.cause is Cause.LOST_PEER}
    failed = {rank for rank, each in others.items() if each.cause not in CONSEQUENCES}
    ends = [end for node in nodes for end in node.status.ends if end.rank != cause.rank]
    stopped = {end.rank for end in ends if end.returncode} - set(cut_off) - failed
    place = next((f" at {each.frames[-1]}" for each in cut_off.values() if each.frames), "")
    return "; ".join(
        f"{numbered('rank', (rank for rank in ranks if rank is not None))} {what}"
        for ranks, what in [
            (failed, "failed as well"),
            (set(cut_off), f"lost a peer{place}"),
            (stopped, "had to be stopped"),
        ]
        if ranks
    )


def _describe_stop(nodes: Sequence[NodeSnapshot]) -> str:
    ends = [end for node in nodes for end in node.status.ends]
    killed = [end.rank for end in ends if end.returncode == -signal.SIGKILL]
    struck = [end.rank for end in ends if (end.returncode or 0) < 0]
    if killed:
        return f"{numbered('rank', killed)} had to be killed"
    if struck:
        return f"{numbered('rank', struck)} died of the signal"
    started = any(end.returncode is not None for end in ends)
    return "the ranks ended by themselves" if started else "no rank had started"
