"""Proves that some ranks can never go on. Whatever is in doubt counts as able to."""

from collections.abc import Hashable, Mapping

from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.diagnosis.hangs.shared_waits import (
    SETTLED_AFTER,
    SharedWait,
    is_waiting,
    key_of,
)
from safelaunch_agent.model.rank_snapshot import Activity, RankSnapshot
from safelaunch_agent.model.waits import Wait, WaitKind, is_conjecture


def deadlocked(
    job: JobSnapshot, shared_waits: Mapping[Hashable, SharedWait], heed_ways_out: bool = True
) -> set[int]:
    """Start from all that may be stuck, and free each for which any wait could still end."""
    ended = {rank for rank, each in job.ranks.items() if each.activity is Activity.ENDED}
    mismatched = {key for key, shared in shared_waits.items() if shared.mismatched}
    absent = {rank for shared in shared_waits.values() for rank in shared.absent}
    if not (mismatched or absent & ended or any(job.rank(each).in_wait for each in absent)):
        return set()  # the usual stall, which in a large job is worth a short cut
    stuck = {rank for rank, each in job.ranks.items() if _may_be_stuck(each, job.now)}
    stuck -= {rank for rank in stuck if heed_ways_out and job.ranks[rank].way_out}
    while stuck:
        helpless = ended | {rank for rank in stuck if _cannot_help(job.ranks[rank])}
        hopeless = mismatched | {
            key for key, each in shared_waits.items() if each.absent & helpless
        }
        nobody_left = len(helpless) == job.world_size
        still_stuck = {
            rank
            for rank in stuck
            for snapshot in [job.ranks[rank]]
            if all(
                nobody_left if _is_unseen(wait) else key_of(snapshot, wait) in hopeless
                for wait in snapshot.waits
            )
        }
        if still_stuck == stuck:
            break
        stuck = still_stuck
    return stuck


def _cannot_help(snapshot: RankSnapshot) -> bool:
    """A rank with a way out is among the stuck only while we ask what would be without it."""
    return snapshot.blocked or bool(snapshot.way_out)


def _is_unseen(wait: Wait) -> bool:
    return wait.kind is WaitKind.UNKNOWN


def _may_be_stuck(snapshot: RankSnapshot, now: float) -> bool:
    at_rest = snapshot.activity is Activity.IDLE and not snapshot.sending
    return (
        snapshot.in_wait
        and is_waiting(snapshot)
        and snapshot.activity is not Activity.ENDED
        and now - snapshot.wait_at >= SETTLED_AFTER
        and not all(map(_is_unseen, snapshot.waits))  # it may wait for somebody outside the job
        and not any(is_conjecture(wait, snapshot.recorder_problem) for wait in snapshot.waits)
        and (
            at_rest or all(each.on_device or each.kind is WaitKind.INIT for each in snapshot.waits)
        )
    )
