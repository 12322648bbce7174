"""Groups the waiting ranks by what they wait in, and works out who is missing from each."""

import functools
import re
from collections.abc import Hashable
from dataclasses import dataclass, field

from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.model.rank_snapshot import Activity, RankSnapshot
from safelaunch_agent.model.waits import Wait, WaitKind, from_spans

# These hold their peers up even in a collective that they have entered.
INCAPABLE = {Activity.FROZEN, Activity.IN_KERNEL, Activity.UNREACHABLE, Activity.IN_DEBUGGER}
NOT_WAITING = (*INCAPABLE, Activity.AT_BARRIER)
# No member can complete these before all have begun, as the root of a broadcast can.
END_TOGETHER = ("allreduce", "allgather", "reducescatter")
# These complete for some members while another has called something else.
END_APART = ("broadcast", "scatter", "reduce", "gather")
# Each rank's evidence is up to two seconds old. After this long, all of it is true at once.
SETTLED_AFTER = 5.0


@dataclass(eq=False)
class SharedWait:
    wait: Wait
    present: dict[int, Wait] = field(default_factory=dict)
    awaited: set[int] = field(default_factory=set)
    absent: set[int] = field(default_factory=set)  # those of them that are known not to have come
    passed: set[int] = field(default_factory=set)  # members for which it has completed

    @property
    def mismatched(self) -> bool:
        """Only once all are there: until then, calls that differ may yet turn out to fit."""
        if self.awaited or not self.wait.sequence:
            return False
        return all(each.recorded for each in self.present.values()) and len(self.factions()) > 1

    def factions(self) -> list[list[int]]:
        """The ranks, by what they have called. The smallest group is first."""
        sized = all(wait.payload_size is not None for wait in self.present.values())
        factions: dict[Hashable, list[int]] = {}
        for rank, wait in self.present.items():
            signature = family(wait.operation), wait.payload_size if sized else None
            factions.setdefault(signature, []).append(rank)
        return sorted(factions.values(), key=len)

    def sides(self) -> list[list[int]]:
        """The factions, with those that have passed, where it is clear what they have called."""
        factions = self.factions()
        apart = [each for each in factions if family(self.present[each[0]].operation) in END_APART]
        if len(apart) == 1:
            apart[0].extend(self.passed)
        return sorted(factions, key=len)


@functools.lru_cache
def family(operation: str) -> str:
    """NCCL has several names for what is one exchange on the wire."""
    return re.sub(r"_barrier|_base|_coalesced|_into_tensor|_tensor|_oop|_", "", operation.lower())


def is_waiting(snapshot: RankSnapshot) -> bool:
    """Not a rank that works on while a collective is pending, nor one whose own GPU lags."""
    if snapshot.activity in NOT_WAITING:
        return False
    waits = [wait for wait in snapshot.waits if not wait.queued]
    if not waits:
        return False
    seen_for_sure = waits[0].kind is not WaitKind.UNKNOWN
    return snapshot.activity is not Activity.WORKING or (seen_for_sure and is_held(snapshot))


def is_held(snapshot: RankSnapshot) -> bool:
    """Having an operation pending is not enough: the rank's own line may be what holds the job."""
    held = snapshot.in_wait or snapshot.activity is Activity.ON_GPU
    return held and not all(wait.queued for wait in snapshot.waits)


def key_of(snapshot: RankSnapshot, wait: Wait) -> Hashable:
    if wait.kind is WaitKind.COLLECTIVE:
        return wait.group, wait.sequence
    return wait.kind, wait.operation, wait.peer


def find_shared_waits(job: JobSnapshot) -> dict[Hashable, SharedWait]:
    shared_waits: dict[Hashable, SharedWait] = {}
    waiting = {rank: each for rank, each in job.ranks.items() if is_waiting(each)}
    for rank, snapshot in waiting.items():
        begun = [wait for wait in snapshot.waits if not wait.queued]
        for wait in [wait for wait in begun if wait.kind is not WaitKind.UNKNOWN] or begun:
            if (key := key_of(snapshot, wait)) not in shared_waits:
                shared_waits[key] = SharedWait(wait)
            shared_waits[key].present[rank] = wait
    by_group_rank = {
        each.group_rank: rank for rank, each in job.ranks.items() if each.group_rank is not None
    }
    others = set(range(job.world_size)) - set(waiting) if shared_waits else set()
    for shared in shared_waits.values():
        wait = shared.wait
        if wait.kind is WaitKind.COLLECTIVE:
            _find_missing(shared, job, by_group_rank)
        elif wait.kind is WaitKind.INIT and wait.members:
            _find_missing_in_init(shared, job)
        elif wait.peer is not None and 0 <= wait.peer < job.world_size:
            shared.awaited = {by_group_rank.get(wait.peer, wait.peer)}
            shared.absent = (
                set() if wait.on_device or wait.peer not in by_group_rank else shared.awaited
            )
        else:
            shared.awaited = others
    return shared_waits


def _find_missing(shared: SharedWait, job: JobSnapshot, by_group_rank: dict[int, int]) -> None:
    wait, group = shared.wait, shared.wait.group or ""
    members = {
        by_group_rank.get(group_rank, group_rank)
        for group_rank in from_spans(wait.members, job.world_size)
    }
    for rank in members - set(shared.present):
        snapshot = job.rank(rank)
        enqueued = snapshot.enqueued.get(group)
        behind = any(
            each.group == group and (each.sequence < wait.sequence or each.queued)
            for each in snapshot.waits
        )
        if (enqueued is not None and enqueued < wait.sequence) or _is_gone(snapshot, wait, job):
            shared.absent.add(rank)
        elif enqueued is None or not wait.sequence or behind or snapshot.activity in INCAPABLE:
            shared.awaited.add(rank)
        elif enqueued > wait.sequence:
            shared.passed.add(rank)
    shared.awaited |= shared.absent


def _is_gone(snapshot: RankSnapshot, wait: Wait, job: JobSnapshot) -> bool:
    """Had it done its part before it ended, the others would have completed by now."""
    needs_all = wait.on_device and wait.recorded and family(wait.operation) in END_TOGETHER
    long_gone = job.now - snapshot.progress_at >= SETTLED_AFTER
    return needs_all and snapshot.activity is Activity.ENDED and long_gone


def _find_missing_in_init(shared: SharedWait, job: JobSnapshot) -> None:
    inits = min(job.rank(rank).inits or 0 for rank in shared.present)
    for rank in set(range(job.world_size)) - set(shared.present):
        snapshot = job.rank(rank)
        through = snapshot.initialised or snapshot.activity is Activity.ENDED
        if snapshot.inits == 0 and snapshot.returned:
            shared.absent.add(rank)
        elif not through or (snapshot.inits or 0) < inits or snapshot.activity in INCAPABLE:
            shared.awaited.add(rank)
    shared.awaited |= shared.absent
