"""Follows the waits from rank to rank, to those that wait for nobody."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from safelaunch_agent.diagnosis.deadlock import deadlocked
from safelaunch_agent.diagnosis.meetings import Meeting, find_meetings, is_held
from safelaunch_agent.diagnosis.scene import Scene
from safelaunch_agent.protocol.standings import Activity, WaitKind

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
    focus: list[Meeting]  # where it goes wrong
    meetings: list[Meeting]
    waiters: set[int]
    roots: set[int]  # waited for, and waiting for nobody
    since: float
    proven: bool
    escapers: tuple[int, ...] = ()  # but for their ways out, it would be proven


def find_stalls(scene: Scene) -> list[Stall]:
    """The oldest first."""
    meetings = find_meetings(scene)
    doomed = deadlocked(scene, meetings)
    any_way_out = any(each.way_out for each in scene.standings.values())
    doubtful = deadlocked(scene, meetings, heed_ways_out=False) if any_way_out else set()
    stalls = [_judge(scene, tied, doomed, doubtful) for tied in _tie_together(meetings.values())]
    return sorted(stalls, key=lambda stall: stall.since)


def judge_alone(meeting: Meeting, scene: Scene) -> Stall:
    """For a meeting that has been pieced together after the event."""
    shape, focus, factions = _judge_knot([meeting])
    suspects, singled_out = _odd_ones(scene, factions)
    waiters = set(meeting.present)
    return Stall(shape, suspects, singled_out, focus, focus, waiters, set(), scene.now, True)


def _tie_together(meetings: Iterable[Meeting]) -> list[list[Meeting]]:
    unseen = dict.fromkeys(meetings)
    by_rank: dict[int, list[Meeting]] = {}
    for meeting in unseen:
        for rank in (*meeting.present, *meeting.awaited):
            by_rank.setdefault(rank, []).append(meeting)
    groups = []
    while unseen:
        group = [unseen.popitem()[0]]
        for meeting in group:  # it grows on the way
            for rank in (*meeting.present, *meeting.awaited):
                for other in by_rank.pop(rank, ()):
                    if other in unseen:
                        del unseen[other]
                        group.append(other)
        groups.append(sorted(group, key=lambda meeting: min(meeting.present)))
    return groups


def _judge(scene: Scene, meetings: list[Meeting], doomed: set[int], doubtful: set[int]) -> Stall:
    waiters = {rank for meeting in meetings for rank in meeting.present}
    held = {rank for rank in waiters if is_held(scene.standings[rank])}
    roots = {rank for meeting in meetings for rank in meeting.awaited} - held
    proven = bool(waiters & doomed)
    escapers = [rank for rank in waiters & doubtful if scene.standings[rank].way_out and not proven]
    core, culpable = meetings, roots
    if proven:  # a rank that is merely late as well has nothing to do with it
        core = [meeting for meeting in meetings if doomed & meeting.present.keys()]
        absent = {rank for meeting in core for rank in meeting.absent}
        culpable = {
            rank for rank in roots & absent if scene.standing(rank).activity is Activity.ENDED
        }

    if culpable:
        shape, suspects = Shape.ABSENT, _most_alarming(scene, culpable)
        focus, singled_out = [each for each in core if suspects[0] in each.awaited], True
    else:
        shape, focus, factions = _judge_knot(core)
        suspects, singled_out = _odd_ones(scene, factions)
        if shape is Shape.ALL_PRESENT:
            singled_out = len(suspects) < len(waiters) or focus[0].wait.kind is WaitKind.INIT
    since = min(scene.standings[rank].wait_at for rank in waiters)
    proof = proven, tuple(sorted(escapers))
    return Stall(shape, suspects, singled_out, focus, meetings, waiters, roots, since, *proof)


def _most_alarming(scene: Scene, ranks: set[int]) -> list[int]:
    for activities in ALARM:
        if found := sorted(rank for rank in ranks if scene.standing(rank).activity in activities):
            return found
    return sorted(ranks)


def _judge_knot(meetings: list[Meeting]) -> tuple[Shape, list[Meeting], list[list[int]]]:
    for meeting in meetings:
        if meeting.mismatched:
            return Shape.MISMATCH, [meeting], meeting.factions()
    if complete := [meeting for meeting in meetings if not meeting.awaited]:
        return Shape.ALL_PRESENT, complete, [list({r for each in complete for r in each.present})]
    # Peel off those who only wait for the cycle, until nothing but the cycle is left.
    cycle, awaited = meetings, set()
    for _ in meetings:
        awaited = {rank for meeting in cycle for rank in meeting.awaited}
        inner = [meeting for meeting in cycle if awaited & meeting.present.keys()]
        if len(inner) in (0, len(cycle)):
            break
        cycle = inner
    factions = (list(awaited & meeting.present.keys() or meeting.present) for meeting in cycle)
    return Shape.CYCLE, cycle, sorted(factions, key=len)


def _odd_ones(scene: Scene, factions: list[list[int]]) -> tuple[list[int], bool]:
    """Those that an exception has thrown off course, or else those that a majority contradicts."""
    everyone = sorted({rank for faction in factions for rank in faction})
    raised = [rank for rank in everyone if scene.main_thread(rank).handling]
    if len(factions) > 1 and 0 < len(raised) < len(everyone):
        return raised, True
    if len(factions) > 1 and 2 * len(factions[-1]) > len(everyone):
        return sorted(set(everyone) - set(factions[-1])), True
    return everyone, False
