"""Puts a stall into words: a warning while it lasts, and an incident once it ends the job."""

from collections import Counter
from collections.abc import Sequence

from safelaunch_agent.diagnosis.hangs import library_calls, other_threads, rank_wording
from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.diagnosis.hangs.shared_waits import SharedWait
from safelaunch_agent.diagnosis.hangs.stalls import Shape, Stall
from safelaunch_agent.diagnosis.hangs.wrong_arguments import find_wrong_group, find_wrong_init
from safelaunch_agent.model.incidents import MOST_LINES, Cause, Incident
from safelaunch_agent.model.rank_snapshot import FINISHED, Activity
from safelaunch_agent.model.stacks import users_frames
from safelaunch_agent.model.waits import Wait, WaitKind
from safelaunch_agent.model.wording import NOBODY_SINGLED_OUT, SAME_CALLS, numbered

WAITS_SHOWN = 4

FIX_EXCEPTION = "fix that exception, and call no collective in an except or a finally block"
INIT_ADVICE = "run safelaunch --check on these nodes, which tries the network between them"
ADVICE = {
    Shape.MISMATCH: SAME_CALLS + ", with tensors of the same size",
    Shape.CYCLE: "make the ranks call their groups, and their sends and receives, in one order",
    Shape.ALL_PRESENT: "give all ranks the same src, dst and new_group() calls; "
    "if they have them, look for a kernel that never ends, and check the network (NCCL_DEBUG=INFO)",
}


def incident_of(stall: Stall, job: JobSnapshot, why: str) -> Incident:
    return _describe_stall(stall, job).adding(why)


def warning_of(stall: Stall, job: JobSnapshot) -> str:
    incident = _describe_stall(stall, job)
    waiters = f"{numbered('rank', stall.waiters)} waited {job.now - stall.since:.0f} s"
    lines = [f"{waiters}; {incident}", *incident.details]
    return "\n  ".join([*lines, *_describe_way_out(stall, job)][:MOST_LINES])


def _describe_stall(stall: Stall, job: JobSnapshot) -> Incident:
    if wrong_arguments := find_wrong_init(job) or find_wrong_group(job):
        return wrong_arguments
    first, absent = stall.suspects[0], stall.shape is Shape.ABSENT
    suspects = set(stall.suspects)
    own = [each for each in stall.shared_waits if each.present.keys() <= suspects]
    what = _accuse(stall, job)
    if absent:
        frames, advice = rank_wording.frames_of(first, job), rank_wording.advice_for(first, job)
        if job.rank(first).activity in FINISHED:
            advice = library_calls.advice_for_absence(stall.focus[0].wait.purpose)
    else:
        caller = other_threads.find_caller(first, _own_wait(stall), job)
        frames = users_frames(caller.frames) if caller else job.frames(first)
        what, advice = _explain_mismatch(stall, job) or (what, _advice_for_mutual(stall, job))
    return Incident(
        Cause.HANG,
        job.hosts(stall.suspects),
        what,
        frames=frames if stall.singled_out else (),
        details=tuple(_explain(stall, job)),
        affected=describe_shared_waits(
            stall.shared_waits, job, leave_out=own if absent else stall.focus
        ),
        advice=advice,
        from_outside=job.rank(first).activity is Activity.IN_KERNEL
        or (stall.shape is Shape.ALL_PRESENT and not stall.proven),
    ).blaming(stall.suspects)


def _explain_mismatch(stall: Stall, job: JobSnapshot) -> tuple[str, str] | None:
    """The accusation and the cure, where we know why the calls differ."""
    first, own, present = stall.suspects[0], _own_wait(stall), stall.focus[0].present
    if stall.shape is not Shape.MISMATCH or not stall.singled_out:
        return None
    call = f"{own.purpose.value if own.purpose else own.operation}{_place_of_call(first, own, job)}"
    handling = job.main_thread(first).handling
    if handling and not all(job.main_thread(rank).handling for rank in present):
        return f"raised {handling}, and while handling that called {call}", FIX_EXCEPTION
    if own.thread and not own.purpose:  # a second thread's call has come between
        return None
    theirs = Counter(each.purpose for rank, each in present.items() if rank not in stall.suspects)
    peers = max(theirs, key=theirs.__getitem__, default=None)
    return library_calls.accuse(own.purpose, peers, call, job.main_thread(first).ddp)


def _advice_for_mutual(stall: Stall, job: JobSnapshot) -> str:
    if stall.focus[0].wait.kind is WaitKind.INIT:
        return INIT_ADVICE
    threaded = any(other_threads.find_communicating(rank, job) for rank in stall.suspects)
    threaded |= bool(_own_wait(stall).thread)
    mismatched = stall.shape is Shape.MISMATCH
    if threaded and mismatched:
        return other_threads.OWN_GROUP
    purposes = {wait.purpose for wait in stall.focus[0].present.values()} if mismatched else set()
    return library_calls.advice_for(purposes) or ADVICE[stall.shape]


def _own_wait(stall: Stall) -> Wait:
    first = stall.suspects[0]
    own = (each.present[first] for each in stall.focus if first in each.present)
    return next(own, stall.focus[0].wait)


def _place_of_call(rank: int, wait: Wait, job: JobSnapshot) -> str:
    caller = other_threads.find_caller(rank, wait, job)
    if caller is None and wait.on_device and wait.origin:  # the rank has gone on since
        return f" at {wait.origin.place}" if wait.origin.place else " in a backward pass"
    if caller is None:
        return job.place(rank)
    return f" in {other_threads.name_of(caller)}{other_threads.place_of(caller)}"


def _describe_way_out(stall: Stall, job: JobSnapshot) -> list[str]:
    if not stall.escapers:
        return []
    snapshot = job.rank(stall.escapers[0])
    assert snapshot.way_out
    way_out = snapshot.way_out.escape.value.format(place=snapshot.way_out.place)
    timeout = max((wait.timeout or 0 for wait in snapshot.waits), default=0)
    torchs = f"torch ends the wait after {timeout:g} s, and " if timeout else ""
    return [
        f"this is no proof of a deadlock, since rank {snapshot.rank} {way_out}",
        f"{torchs}--hang-timeout would end the job",
    ]


def _explain(stall: Stall, job: JobSnapshot) -> list[str]:
    return [
        *_lay_out(stall, job),
        *_describe_second_callers(stall, job),
        *rank_wording.describe_circumstances(stall.suspects[0], job),
        *describe_blind_spots(job),
    ]


def _describe_second_callers(stall: Stall, job: JobSnapshot) -> list[str]:
    """Of two threads in the same collective, nothing shows which came first."""
    first = stall.suspects[0]
    if stall.shape is not Shape.MISMATCH or other_threads.find_caller(first, _own_wait(stall), job):
        return []
    return [
        f"rank {first} also calls a collective in {other_threads.name_of(each)}"
        + other_threads.place_of(each)
        for each in other_threads.find_communicating(first, job)[:1]
    ]


def describe_blind_spots(job: JobSnapshot) -> list[str]:
    blind = {rank: each.recorder_problem for rank, each in job.ranks.items()}
    problem = next(filter(None, blind.values()), None)
    if problem is None:
        return []
    ranks = numbered("rank", (rank for rank in blind if blind[rank] is problem))
    return [f"on {ranks} the flight recorder {problem.value}, so this rests on stacks and counts"]


def _accuse(stall: Stall, job: JobSnapshot) -> str:
    first, shared = stall.suspects[0], stall.focus[0]
    if stall.shape is Shape.ABSENT:
        return _describe_absence(first, shared.wait, job)
    own = _own_wait(stall)
    place = _place_of_call(first, own, job)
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
        return f"they form a cycle of waits; {NOBODY_SINGLED_OUT}"
    same_call = len({wait.operation for wait in shared.present.values()}) == 1
    if not stall.singled_out:
        difference = (
            f"{own.operation} with different sizes" if same_call else "different collectives"
        )
        return f"they called {difference}; {NOBODY_SINGLED_OUT}"
    if same_call:
        return f"called {own.operation} with a different size than its peers{place}"
    return f"called a different collective than its peers, {own.operation},{place}".rstrip(",")


def _describe_absence(rank: int, wait: Wait, job: JobSnapshot) -> str:
    activity = job.rank(rank).activity
    if activity in FINISHED:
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
    return f"{missing}; {rank_wording.describe_activity(rank, job)}"


def describe_wait(wait: Wait) -> str:
    if wait.kind is WaitKind.COLLECTIVE:
        number = f" #{wait.sequence}" if wait.sequence else ""
        call = f"{wait.operation}{number} of {wait.group_name}"
        return f"{wait.purpose.value} ({call})" if wait.purpose else call
    if wait.peer is not None:
        return f"{wait.operation} {'to' if 'send' in wait.operation else 'from'} rank {wait.peer}"
    return wait.operation if " " in wait.operation else f"{wait.operation.removesuffix('()')}()"


def _lay_out(stall: Stall, job: JobSnapshot) -> list[str]:
    """Each side of a mismatch or a cycle."""
    lines = []
    for shared in stall.focus[:WAITS_SHOWN] if stall.shape is not Shape.ABSENT else ():
        unnamed = shared.awaited and shared.wait.peer is None
        awaited = f", waiting for {numbered('rank', shared.awaited)}" if unnamed else ""
        for ranks in shared.factions()[:WAITS_SHOWN]:
            wait = shared.present[ranks[0]]
            payload = f" with {wait.payload}" if wait.payload else ""
            call = f"{describe_wait(wait)}{payload}{_place_of_call(ranks[0], wait, job)}{awaited}"
            lines.append(f"{numbered('rank', ranks)} in {call}")
    return lines


def describe_shared_waits(
    shared_waits: Sequence[SharedWait], job: JobSnapshot, leave_out: Sequence[SharedWait]
) -> str:
    left_out = set(leave_out)
    rest = [each for each in shared_waits if each not in left_out]
    rest.sort(key=lambda shared: -len(shared.present))
    parts = [
        f"{numbered('rank', each.present)} in {describe_wait(each.wait)}"
        + _place_of_call(min(each.present), each.present[min(each.present)], job)
        for each in rest[:WAITS_SHOWN]
    ]
    if others := {rank for each in rest[WAITS_SHOWN:] for rank in each.present}:
        parts.append(f"{len(others)} more in other waits")
    return "; ".join(parts)
