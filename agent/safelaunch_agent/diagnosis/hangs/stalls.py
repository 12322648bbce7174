"""Follows the waits from rank to rank, to those that wait for nobody."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from safelaunch_agent.diagnosis.hangs.deadlock import deadlocked
from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.diagnosis.hangs.shared_waits import (
    SETTLED_AFTER,
    SharedWait,
    find_shared_waits,
    is_held,
)
from safelaunch_agent.model.ddp_state import Backward
from safelaunch_agent.model.rank_snapshot import Activity
from safelaunch_agent.model.stacks import ThreadStack
from safelaunch_agent.model.waits import WaitKind

# Of several ranks that are waited for, the most alarming kind is named.
ALARM = [
    {Activity.UNREACHABLE},
    {Activity.FROZEN, Activity.IN_KERNEL, Activity.IN_DEBUGGER},
    {Activity.ENDED, Activity.AT_BARRIER},
    {Activity.IDLE},
    {Activity.ON_GPU},
]


class Shape(enum.Enum):
    ABSENT = "the suspects have not come"
    MISMATCH = "all have come, but with different calls"
    CYCLE = "each waits for another"
    ALL_PRESENT = "all have come, and still it does not complete"


@dataclass(frozen=True)
class Stall:
    """Ranks that are tied together by their waits."""

    shape: Shape
    suspects: list[int]
    singled_out: bool  # False if the suspects are merely all that are involved
    focus: list[SharedWait]  # where it goes wrong
    shared_waits: list[SharedWait]
    waiters: set[int]
    roots: set[int]  # waited for, and waiting for nobody
    since: float
    proven: bool
    escapers: tuple[int, ...] = ()  # but for their ways out, it would be proven


def find_stalls(job: JobSnapshot) -> list[Stall]:
    """The oldest first."""
    shared_waits = find_shared_waits(job)
    doomed = deadlocked(job, shared_waits)
    any_way_out = any(each.way_out for each in job.ranks.values())
    doubtful = deadlocked(job, shared_waits, heed_ways_out=False) if any_way_out else set()
    stalls = [_judge(job, tied, doomed, doubtful) for tied in _tie_together(shared_waits.values())]
    return sorted(stalls, key=lambda stall: stall.since)


def judge_alone(shared: SharedWait, job: JobSnapshot) -> Stall:
    """For a wait that has been pieced together after the event."""
    shape, focus, factions = _judge_mutual([shared])
    suspects, singled_out = _odd_ones(job, factions)
    waiters = set(shared.present)
    return Stall(shape, suspects, singled_out, focus, focus, waiters, set(), job.now, True)


def _tie_together(shared_waits: Iterable[SharedWait]) -> list[list[SharedWait]]:
    unseen = dict.fromkeys(shared_waits)
    if len(unseen) == 1:  # then a large job is spared a list for each rank
        return [list(unseen)]
    by_rank: dict[int, list[SharedWait]] = {}
    for shared in unseen:
        for rank in (*shared.present, *shared.awaited):
            by_rank.setdefault(rank, []).append(shared)
    groups = []
    while unseen:
        group = [unseen.popitem()[0]]
        for shared in group:  # it grows on the way
            for rank in (*shared.present, *shared.awaited):
                for other in by_rank.pop(rank, ()):
                    if other in unseen:
                        del unseen[other]
                        group.append(other)
        groups.append(sorted(group, key=lambda shared: min(shared.present)))
    return groups


def _judge(
    job: JobSnapshot, shared_waits: list[SharedWait], doomed: set[int], doubtful: set[int]
) -> Stall:
    waiters = {rank for shared in shared_waits for rank in shared.present}
    held = {rank for rank in waiters if is_held(job.ranks[rank])}
    roots = {rank for shared in shared_waits for rank in shared.awaited} - held
    proven = bool(waiters & doomed)
    escapers = [rank for rank in waiters & doubtful if job.ranks[rank].way_out and not proven]
    since = min(job.ranks[rank].wait_at for rank in waiters)
    core, culpable = shared_waits, roots
    if proven:  # a rank that is merely late as well has nothing to do with it
        core = [shared for shared in shared_waits if doomed & shared.present.keys()]
    absent = roots & {rank for shared in core for rank in shared.absent}
    if proven:
        culpable = {rank for rank in absent if job.rank(rank).activity is Activity.ENDED}
    elif absent:
        culpable = {rank for rank in roots if not _fell_silent_later(job, rank, since)}

    if culpable:
        shape, suspects = Shape.ABSENT, _most_alarming(job, culpable, absent)
        focus, singled_out = [each for each in core if suspects[0] in each.awaited], True
    else:
        shape, focus, factions = _judge_mutual(core)
        suspects, singled_out = _odd_ones(job, factions)
        if shape is Shape.ALL_PRESENT:
            singled_out = len(suspects) < len(waiters) or focus[0].wait.kind is WaitKind.INIT
    proof = proven, tuple(sorted(escapers))
    return Stall(shape, suspects, singled_out, focus, shared_waits, waiters, roots, since, *proof)


def _fell_silent_later(job: JobSnapshot, rank: int, since: float) -> bool:
    """Then its silence is not what began the stall. A busy head may just not have read it yet."""
    snapshot = job.rank(rank)
    return (
        snapshot.activity is Activity.UNREACHABLE and snapshot.progress_at > since + SETTLED_AFTER
    )


def _most_alarming(job: JobSnapshot, ranks: set[int], absent: set[int]) -> list[int]:
    """Among equals, those known not to have come: the others' evidence may be on its way."""
    still = [job.ranks[rank] for rank in ranks & job.ranks.keys()]
    for activities in ALARM:
        if found := {each.rank for each in still if each.activity in activities}:
            return sorted(found & absent or found)
    return sorted(ranks)


def _judge_mutual(
    shared_waits: list[SharedWait],
) -> tuple[Shape, list[SharedWait], list[list[int]]]:
    for shared in shared_waits:
        if shared.mismatched:
            return Shape.MISMATCH, [shared], shared.sides()
    if complete := [shared for shared in shared_waits if not shared.awaited]:
        return Shape.ALL_PRESENT, complete, [list({r for each in complete for r in each.present})]
    # Peel off those who only wait for the cycle, until nothing but the cycle is left.
    cycle, awaited = shared_waits, set()
    for _ in shared_waits:
        awaited = {rank for shared in cycle for rank in shared.awaited}
        inner = [shared for shared in cycle if awaited & shared.present.keys()]
        if len(inner) in (0, len(cycle)):
            break
        cycle = inner
    factions = (list(awaited & shared.present.keys() or shared.present) for shared in cycle)
    return Shape.CYCLE, cycle, sorted(factions, key=len)


def _odd_ones(job: JobSnapshot, factions: list[list[int]]) -> tuple[list[int], bool]:
    """Those that are known to be off course, or else those that a majority contradicts."""
    everyone = sorted({rank for faction in factions for rank in faction})
    astray = [rank for rank in everyone if _is_astray(job.main_thread(rank))]
    if len(factions) > 1 and 0 < len(astray) < len(everyone):
        return astray, True
    if len(factions) > 1 and 2 * len(factions[-1]) > len(everyone):
        return sorted(set(everyone) - set(factions[-1])), True
    return everyone, False


def _is_astray(main: ThreadStack) -> bool:
    return bool(main.handling or (main.ddp and main.ddp.backward is Backward.PARTIAL))
