"""Groups the waiting ranks by what they wait in, and works out who is missing from each."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field

from safelaunch_agent.diagnosis.scene import Scene
from safelaunch_agent.protocol.standings import Activity, Standing, Wait, WaitKind, from_spans

# These hold their peers up even in a collective that they have entered.
INCAPABLE = {Activity.FROZEN, Activity.IN_KERNEL, Activity.UNREACHABLE, Activity.IN_DEBUGGER}
# No member can complete these before all have begun, as the root of a broadcast can.
END_TOGETHER = ("allreduce", "allgather", "reducescatter")
# Each rank's evidence is up to two seconds old. After this long, all of it is true at once.
SETTLED_AFTER = 5.0


@dataclass(eq=False)
class Meeting:
    wait: Wait
    present: dict[int, Wait] = field(default_factory=dict)
    awaited: set[int] = field(default_factory=set)
    absent: set[int] = field(default_factory=set)  # those of them that are known not to have come

    @property
    def mismatched(self) -> bool:
        """Only once all are there: until then, calls that differ may yet turn out to fit."""
        recorded = self.wait.sequence > 0 and all(each.recorded for each in self.present.values())
        return recorded and not self.awaited and len(self.factions()) > 1

    def factions(self) -> list[list[int]]:
        """The ranks, by what they have called. The smallest group is first."""
        sized = all(wait.payload_size is not None for wait in self.present.values())
        factions: dict[Hashable, list[int]] = {}
        for rank, wait in self.present.items():
            signature = _family(wait.operation), wait.payload_size if sized else None
            factions.setdefault(signature, []).append(rank)
        return sorted(factions.values(), key=len)


def _family(operation: str) -> str:
    """NCCL has several names for what is one exchange on the wire."""
    return re.sub(r"_barrier|_base|_coalesced|_into_tensor|_tensor|_oop|_", "", operation.lower())


def is_waiting(standing: Standing) -> bool:
    """Not a rank that works on while a collective is pending, nor one whose own GPU lags."""
    if standing.activity in (*INCAPABLE, Activity.AT_BARRIER):
        return False
    waits = [wait for wait in standing.waits if not wait.queued]
    if not waits:
        return False
    seen_for_sure = waits[0].kind is not WaitKind.UNKNOWN
    return standing.activity is not Activity.WORKING or (seen_for_sure and is_held(standing))


def is_held(standing: Standing) -> bool:
    """Having an operation pending is not enough: the rank's own line may be what holds the job."""
    held = standing.in_wait or standing.activity is Activity.ON_GPU
    return held and not all(wait.queued for wait in standing.waits)


def key_of(standing: Standing, wait: Wait) -> Hashable:
    if wait.kind is WaitKind.COLLECTIVE:
        return wait.group, wait.sequence
    return wait.kind, wait.operation, wait.peer


def find_meetings(scene: Scene) -> dict[Hashable, Meeting]:
    meetings: dict[Hashable, Meeting] = {}
    waiting = {rank: each for rank, each in scene.standings.items() if is_waiting(each)}
    for rank, standing in waiting.items():
        begun = [wait for wait in standing.waits if not wait.queued]
        for wait in [wait for wait in begun if wait.kind is not WaitKind.UNKNOWN] or begun:
            meetings.setdefault(key_of(standing, wait), Meeting(wait)).present[rank] = wait
    seats = {each.seat: rank for rank, each in scene.standings.items() if each.seat is not None}
    others = set(range(scene.world_size)) - set(waiting) if meetings else set()
    for meeting in meetings.values():
        wait = meeting.wait
        if wait.kind is WaitKind.COLLECTIVE:
            _call_roll(meeting, scene, seats)
        elif wait.kind is WaitKind.INIT and wait.members:
            _call_roll_in_init(meeting, scene)
        elif wait.peer is not None and 0 <= wait.peer < scene.world_size:
            meeting.awaited = {seats.get(wait.peer, wait.peer)}
            meeting.absent = set() if wait.on_device or wait.peer not in seats else meeting.awaited
        else:
            meeting.awaited = others
    return meetings


def _call_roll(meeting: Meeting, scene: Scene, seats: dict[int, int]) -> None:
    wait, group = meeting.wait, meeting.wait.group or ""
    members = {seats.get(seat, seat) for seat in from_spans(wait.members, scene.world_size)}
    for rank in members - set(meeting.present):
        standing = scene.standing(rank)
        enqueued = standing.enqueued.get(group)
        behind = any(
            each.group == group and (each.sequence < wait.sequence or each.queued)
            for each in standing.waits
        )
        if (enqueued is not None and enqueued < wait.sequence) or _is_gone(standing, wait, scene):
            meeting.absent.add(rank)
        elif enqueued is None or not wait.sequence or behind or standing.activity in INCAPABLE:
            meeting.awaited.add(rank)
    meeting.awaited |= meeting.absent


def _is_gone(standing: Standing, wait: Wait, scene: Scene) -> bool:
    """Had it done its part before it ended, the others would have completed by now."""
    needs_all = wait.on_device and wait.recorded and _family(wait.operation) in END_TOGETHER
    long_gone = scene.now - standing.progress_at >= SETTLED_AFTER
    return needs_all and standing.activity is Activity.ENDED and long_gone


def _call_roll_in_init(meeting: Meeting, scene: Scene) -> None:
    inits = min(scene.standing(rank).inits or 0 for rank in meeting.present)
    for rank in set(range(scene.world_size)) - set(meeting.present):
        standing = scene.standing(rank)
        through = standing.initialised or standing.activity is Activity.ENDED
        if standing.inits == 0 and standing.returned:
            meeting.absent.add(rank)
        elif not through or (standing.inits or 0) < inits or standing.activity in INCAPABLE:
            meeting.awaited.add(rank)
    meeting.awaited |= meeting.absent
