"""Puts a stall into words: a warning while it lasts, and an incident once it ends the job."""

from collections.abc import Sequence

from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.diagnosis.hangs.shared_waits import SharedWait
from safelaunch_agent.diagnosis.hangs.stalls import Shape, Stall
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.rank_snapshot import Activity
from safelaunch_agent.model.waits import Wait, WaitKind
from safelaunch_agent.model.wording import NOBODY_SINGLED_OUT, SAME_STEPS, numbered

WAITS_SHOWN = 4

SAME_CALLS = "make every rank call the same collectives in the same order, whatever its data"
ADVICE = {
    Shape.MISMATCH: SAME_CALLS + ", with tensors of the same size",
    Shape.CYCLE: "make the ranks call their groups, and their sends and receives, in one order",
    Shape.ALL_PRESENT: "give all ranks the same src, dst and new_group() calls; "
    "if they have them, look for a kernel that never ends, and check the network (NCCL_DEBUG=INFO)",
    Activity.UNREACHABLE: "check the node and its network, and exclude it if this happens again",
    Activity.FROZEN: "find what sent it SIGSTOP",
    Activity.IN_KERNEL: "check the node's file systems and drivers, starting with dmesg",
    Activity.IN_DEBUGGER: "remove the breakpoint, or drop --hang-timeout while you debug",
    Activity.ENDED: SAME_STEPS,
    Activity.AT_BARRIER: SAME_STEPS,
    Activity.IDLE: "see what that line waits for: a loader, a lock, a file or a server",
    Activity.ON_GPU: "look for a kernel that never ends (CUDA_LAUNCH_BLOCKING=1 shows its line), "
    "or check that GPU",
}
SLOW_ADVICE = "if this work is meant to take so long, raise the timeout; if not, see why it loops"


def incident_of(stall: Stall, job: JobSnapshot, why: str) -> Incident:
    first, alone = stall.suspects[0], len(stall.suspects) == 1
    absent = stall.shape is Shape.ABSENT
    own = [each for each in stall.shared_waits if each.present.keys() <= set(stall.suspects)]
    return Incident(
        Cause.HANG,
        job.hosts(stall.suspects),
        _accuse(stall, job),
        rank=first if alone else None,
        suspects=() if alone else tuple(stall.suspects),
        frames=job.frames(first) if stall.singled_out else (),
        details=(*_explain(stall, job), why),
        affected=describe_shared_waits(
            stall.shared_waits, job, leave_out=own if absent else stall.focus
        ),
        advice=ADVICE.get(job.rank(first).activity if absent else stall.shape, SLOW_ADVICE),
    )


def warning_of(stall: Stall, job: JobSnapshot) -> str:
    waiters = f"{numbered('rank', stall.waiters)} waited {job.now - stall.since:.0f} s"
    who = f"{numbered('rank', stall.suspects)} on {job.hosts(stall.suspects)}"
    lines = [f"warning: {waiters}; {who}: {_accuse(stall, job)}"]
    return "\n  ".join([*lines, *_explain(stall, job), *_describe_way_out(stall, job)])


def _describe_way_out(stall: Stall, job: JobSnapshot) -> list[str]:
    if not stall.escapers:
        return []
    snapshot = job.rank(stall.escapers[0])
    timeout = max((wait.timeout or 0 for wait in snapshot.waits), default=0)
    torchs = f"torch ends the wait after {timeout:g} s, and " if timeout else ""
    return [
        f"this is no proof of a deadlock, since rank {snapshot.rank} {snapshot.way_out}",
        f"{torchs}--hang-timeout would end the job",
    ]


def _explain(stall: Stall, job: JobSnapshot) -> list[str]:
    return [
        *_lay_out(stall, job),
        *describe_circumstances(stall.suspects[0], job),
        *describe_blind_spots(job),
    ]


def describe_blind_spots(job: JobSnapshot) -> list[str]:
    blind = {rank: each.recorder_problem for rank, each in job.ranks.items()}
    problem = next(filter(None, blind.values()), None)
    ranks = numbered("rank", (rank for rank in blind if blind[rank] == problem))
    notice = f"on {ranks} the flight recorder {problem}, so this rests on stacks and counts"
    return [notice] if problem else []


def _accuse(stall: Stall, job: JobSnapshot) -> str:
    first, shared = stall.suspects[0], stall.focus[0]
    place = job.place(first)
    if stall.shape is Shape.ABSENT:
        return _describe_absence(first, shared.wait, job)
    own = next((each.present[first] for each in stall.focus if first in each.present), shared.wait)
    if stall.shape is Shape.ALL_PRESENT:
        if stall.singled_out:
            return f"stalled inside {describe_wait(own)}{place}"
        seen = "all have arrived at" if own.kind is WaitKind.COLLECTIVE else "all wait in"
        return f"{seen} {describe_wait(own)}, which does not complete; {NOBODY_SINGLED_OUT}"
    if stall.shape is Shape.CYCLE:
        if stall.singled_out:
            return (
                f"left the others' order for {describe_wait(own)}{place}, closing a cycle of waits"
            )
        return f"a cycle of waits; {NOBODY_SINGLED_OUT}"
    same_call = len({wait.operation for wait in shared.present.values()}) == 1
    if not stall.singled_out:
        difference = f"different sizes in {own.operation}" if same_call else "different collectives"
        return f"{difference}; {NOBODY_SINGLED_OUT}"
    if same_call:
        return f"called {own.operation} with a different size than its peers{place}"
    return f"called a different collective than its peers, {own.operation},{place}".rstrip(",")


def _describe_absence(rank: int, wait: Wait, job: JobSnapshot) -> str:
    activity = job.rank(rank).activity
    if activity in (Activity.ENDED, Activity.AT_BARRIER):
        return f"ended early, before {describe_wait(wait)}"
    if activity is Activity.UNREACHABLE:
        return f"its node is silent, and its peers wait in {describe_wait(wait)}"
    if wait.kind is WaitKind.INIT:
        missing = "stalled before init_process_group()"
    elif wait.kind is WaitKind.COLLECTIVE:
        missing = f"never arrived at {describe_wait(wait)}"
    else:
        call = wait.operation if wait.peer == rank else describe_wait(wait)
        missing = f"keeps its peers waiting in {call}"
    return f"{missing}; {describe_activity(rank, job)}"


def describe_activity(rank: int, job: JobSnapshot) -> str:
    snapshot = job.rank(rank)
    doing = "it is" if snapshot.activity is Activity.UNKNOWN else f"it is {snapshot.activity.value}"
    capable = snapshot.activity in (Activity.WORKING, Activity.IDLE)
    gil = ", in a call that holds the GIL," if capable and not snapshot.answers else ""
    place = job.place(rank)
    return (
        f"{doing}{gil}{place}".rstrip(",") if place or doing != "it is" else "its line is unknown"
    )


def describe_circumstances(rank: int, job: JobSnapshot) -> list[str]:
    snapshot, handling = job.rank(rank), job.main_thread(rank).handling
    return [
        f"rank {rank} {text}"
        for text, applies in [
            (f"is handling {handling}", handling),
            (f"is in section {snapshot.section and snapshot.section.name!r}", snapshot.section),
            (f"last reported step {snapshot.step}", snapshot.step is not None),
        ]
        if applies
    ]


def describe_wait(wait: Wait) -> str:
    if wait.kind is WaitKind.COLLECTIVE:
        number = f" #{wait.sequence}" if wait.sequence else ""
        return f"{wait.operation}{number} of {wait.group_name}"
    if wait.peer is not None:
        return f"{wait.operation} {'to' if 'send' in wait.operation else 'from'} rank {wait.peer}"
    return wait.operation if " " in wait.operation else f"{wait.operation.removesuffix('()')}()"


def _lay_out(stall: Stall, job: JobSnapshot) -> list[str]:
    """Each side of a mismatch or a cycle."""
    lines = []
    for shared in stall.focus[:WAITS_SHOWN] if stall.shape is not Shape.ABSENT else ():
        awaited = f" for {numbered('rank', shared.awaited)}" if shared.awaited else ""
        for ranks in shared.factions()[:WAITS_SHOWN]:
            wait = shared.present[ranks[0]]
            payload = f" with {wait.payload}" if wait.payload else ""
            call = f"{describe_wait(wait)}{payload}{awaited}{job.place(ranks[0])}"
            lines.append(f"{numbered('rank', ranks)} in {call}")
    return lines


def describe_shared_waits(
    shared_waits: Sequence[SharedWait], job: JobSnapshot, leave_out: Sequence[SharedWait]
) -> str:
    rest = [each for each in shared_waits if each not in leave_out]
    rest.sort(key=lambda shared: -len(shared.present))
    parts = [
        f"{numbered('rank', each.present)} in {describe_wait(each.wait)}"
        + job.place(min(each.present))
        for each in rest[:WAITS_SHOWN]
    ]
    if others := {rank for each in rest[WAITS_SHOWN:] for rank in each.present}:
        parts.append(f"{len(others)} more in other waits")
    return "; ".join(parts)
