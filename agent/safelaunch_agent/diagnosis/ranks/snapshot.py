"""Sums up what a node knows of a rank, for the head to compare with the others."""

import signal

from msgspec.structs import replace

from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.rank_messages import Evidence
from safelaunch_agent.model.rank_snapshot import Activity, RankSnapshot
from safelaunch_agent.model.rank_state import RankState
from safelaunch_agent.model.stacks import Crash
from safelaunch_agent.model.waits import Wait, WaitKind

SILENT_BEATS = 3

UNSEEN_WAIT = Wait(WaitKind.UNKNOWN, "a collective", on_device=True)


def snapshot_of(rank: RankState, now: float, beat_interval: float) -> RankSnapshot:
    progress, broken = rank.progress, rank.waits.broken
    evidence = (broken and broken.evidence) or rank.waits.latest
    if rank.barrier.destroy_waits and rank.waits.last_on_gpu and not broken:
        evidence = replace(rank.waits.last_on_gpu, on_gpu=True)
    fatal = rank.exit.fatal_error
    watchdog_fired = fatal is not None and fatal.kind is Cause.TIMED_OUT
    if watchdog_fired and not evidence.waits:
        evidence = rank.waits.last_on_gpu or replace(evidence, waits=(UNSEEN_WAIT,), in_wait=True)
    failed = bool(rank.status or rank.exit.returncode)
    answers = (
        progress.heard_at is not None and now - progress.heard_at < SILENT_BEATS * beat_interval
    )
    # Evidence grows stale while a rank is silent, but a failed one's last stands.
    waits = evidence.waits if failed or broken or (rank.alive and answers) else ()
    groups = rank.waits.at_last_barrier.groups | (evidence.groups if rank.alive and answers else {})
    wait_at = now if progress.wait_at is None else progress.wait_at
    aborted = rank.exit.returncode == -signal.SIGABRT
    limits = [wait.timeout for wait in waits if wait.timeout is not None]
    # The watchdog's words are lost to us if the script has sent its stderr elsewhere.
    waited = rank.moments.get("exited", now) - wait_at + SILENT_BEATS * beat_interval
    expired = watchdog_fired or (aborted and any(waited >= limit for limit in limits))
    # Its own GPU has held the collective up, and its end is only the result.
    lagged = expired and bool(waits) and all(wait.queued for wait in waits)
    return RankSnapshot(
        rank.rank,
        Activity.ON_GPU if lagged else _activity(rank, evidence),
        progress.progress_at,
        progress.work_at,
        wait_at if waits else 0.0,
        waits,
        evidence.last_call,
        evidence.in_wait,
        evidence.blocked,
        sending=bool(progress.work and progress.work.sending),
        timed_out=expired or bool(broken and broken.kind is Cause.TIMED_OUT),
        aborted=aborted and not expired and _in_collective(rank.exit.crash),
        enqueued={key: group.enqueued for key, group in groups.items()},
        group_rank=evidence.group_rank,
        inits=None if progress.heard_at is None else progress.inits,
        unusual_init=rank.unusual_init,
        initialised=progress.beat.initialised,
        returned=rank.status is not None,
        answers=answers or not rank.alive or not progress.has_speaker,
        calls_heartbeat=progress.beat.calls_heartbeat,
        step=progress.beat.step,
        section=progress.section,
        overdue=progress.overdue_section(now) if rank.alive else None,
        subgroups=evidence.subgroups,
        way_out=evidence.way_out,
        recorder_problem=evidence.recorder_problem,
    )


def _activity(rank: RankState, evidence: Evidence) -> Activity:
    work = rank.progress.work
    for activity, applies in [
        (Activity.ENDED, not rank.alive),
        (Activity.IN_DEBUGGER, rank.kernel.traced or evidence.in_debugger),
        (Activity.FROZEN, rank.kernel.stopped_since is not None),
        (Activity.AT_BARRIER, rank.barrier.waiting and not rank.barrier.destroy_waits),
        (Activity.IN_KERNEL, rank.progress.in_kernel),
        (Activity.ON_GPU, evidence.on_gpu),
        (Activity.WORKING, work and work.working),
        (Activity.IDLE, work),
    ]:
        if applies:
            return activity
    return Activity.UNKNOWN


def _in_collective(crash: Crash | None) -> bool:
    waits_there = ("/distributed_c10d.py", "/autograd/graph.py")
    innermost = crash.frames[-1:] if crash and crash.in_native_thread else ()
    return any(frame.file.endswith(waits_there) for frame in innermost)
