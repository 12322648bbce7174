"""Puts into words where ranks stand, and what they do there."""

from collections.abc import Iterable

from safelaunch_agent.diagnosis.hangs import other_threads
from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.model.rank_snapshot import Activity
from safelaunch_agent.model.stacks import Frame, Loss, ThreadStack, users_frames
from safelaunch_agent.model.wording import NODE_LOST_ADVICE, SAME_STEPS, numbered

PLACES_SHOWN = 4
THREADS_SHOWN = 2

ADVICE = {
    Activity.UNREACHABLE: NODE_LOST_ADVICE,
    Activity.FROZEN: "find what sent it SIGSTOP",
    Activity.IN_KERNEL: "check the node's file systems and drivers, starting with dmesg",
    Activity.IN_DEBUGGER: "remove the breakpoint, or drop --hang-timeout while you debug",
    Activity.ENDED: SAME_STEPS,
    Activity.AT_BARRIER: SAME_STEPS,
    Activity.IDLE: "see what that line waits for: a loader, a lock, a file or a server",
    Activity.ON_GPU: "look for a kernel that never ends (CUDA_LAUNCH_BLOCKING=1 shows its line), "
    "or check that GPU",
}
SLOW_ADVICE = (
    "if this work is meant to take so long, give it a safelaunch.section(timeout=...), and the "
    "process group a longer timeout; if not, see why it loops"
)


def _surely_awaited(rank: int, job: JobSnapshot) -> ThreadStack | None:
    awaited = other_threads.find_awaited(rank, job)
    return awaited[0] if awaited and other_threads.waits_inside(rank, job) else None


def frames_of(rank: int, job: JobSnapshot) -> tuple[Frame, ...]:
    """They go on into the thread or child that it waits for."""
    awaited = _surely_awaited(rank, job)
    is_telling = awaited and (awaited.loss is Loss.THREAD or other_threads.runs_users_code(awaited))
    return job.frames(rank) + (users_frames(awaited.frames) if awaited and is_telling else ())


def advice_for(rank: int, job: JobSnapshot) -> str:
    activity, awaited = job.rank(rank).activity, _surely_awaited(rank, job)
    if awaited and (awaited.died_of or activity is Activity.IDLE):
        return other_threads.advice_for(awaited)
    return ADVICE.get(activity, SLOW_ADVICE)


def describe_place(rank: int, job: JobSnapshot) -> str:
    """Such as " at train.py:12 in main, and its loader's worker stands at ...", or nothing."""
    awaited = _surely_awaited(rank, job)
    return job.place(rank) + (f", and {other_threads.describe_thread(awaited)}" if awaited else "")


def describe_activity(rank: int, job: JobSnapshot, subject: str = "it is") -> str:
    snapshot, place = job.rank(rank), describe_place(rank, job)
    if snapshot.activity is Activity.UNKNOWN:
        return f"{subject}{place}" if place else "its line is unknown"
    capable = snapshot.activity in (Activity.WORKING, Activity.IDLE)
    gil = ", in a call that holds the GIL," if capable and not snapshot.answers else ""
    return f"{subject} {snapshot.activity.value}{gil}{place}".rstrip(",")


def describe_circumstances(rank: int, job: JobSnapshot) -> list[str]:
    snapshot, handling = job.rank(rank), job.main_thread(rank).handling
    lines = [
        f"rank {rank} {text}"
        for text, applies in [
            (f"is handling {handling}", handling),
            (f"is in section {snapshot.section and snapshot.section.name!r}", snapshot.section),
            (f"last reported step {snapshot.step}", snapshot.step is not None),
        ]
        if applies
    ]
    named = _surely_awaited(rank, job)
    others = [each for each in other_threads.find_awaited(rank, job) if each is not named]
    return lines + [
        f"rank {rank}: {other_threads.describe_thread(each)}" for each in others[:THREADS_SHOWN]
    ]


def by_place(ranks: Iterable[int], job: JobSnapshot) -> list[list[int]]:
    """The rarest place first."""
    places: dict[str, list[int]] = {}
    for rank in sorted(ranks):
        places.setdefault(describe_place(rank, job), []).append(rank)
    return sorted(places.values(), key=len)


def describe_places(places: list[list[int]], descriptions: Iterable[str]) -> list[str]:
    """A line for each of the first few. `descriptions` says of each place what its ranks do."""
    shown = zip(places[:PLACES_SHOWN], descriptions, strict=False)
    lines = [f"{numbered('rank', ranks)} {description}" for ranks, description in shown]
    if rest := [rank for ranks in places[PLACES_SHOWN:] for rank in ranks]:
        lines.append(f"{numbered('rank', rest)} stood elsewhere, which --report keeps")
    return lines
