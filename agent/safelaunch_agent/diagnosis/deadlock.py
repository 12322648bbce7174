"""Proves that some ranks can never go on. Whatever is in doubt counts as able to."""

from collections.abc import Hashable, Mapping

from safelaunch_agent.diagnosis.meetings import SETTLED_AFTER, Meeting, is_waiting, key_of
from safelaunch_agent.diagnosis.scene import Scene
from safelaunch_agent.protocol.standings import Activity, Standing, Wait, WaitKind, is_conjecture


def deadlocked(
    scene: Scene, meetings: Mapping[Hashable, Meeting], heed_ways_out: bool = True
) -> set[int]:
    """Start from all that may be stuck, and free each for which any wait could still end."""
    stuck = {rank for rank, each in scene.standings.items() if _may_be_stuck(each, scene.now)}
    stuck -= {rank for rank in stuck if heed_ways_out and scene.standings[rank].way_out}
    ended = {rank for rank, each in scene.standings.items() if each.activity is Activity.ENDED}
    mismatched = {key for key, meeting in meetings.items() if meeting.mismatched}
    while stuck:
        helpless = ended | {rank for rank in stuck if _cannot_help(scene.standings[rank])}
        hopeless = mismatched | {key for key, each in meetings.items() if each.absent & helpless}
        nobody_left = len(helpless) == scene.world_size
        still_stuck = {
            rank
            for rank in stuck
            for standing in [scene.standings[rank]]
            if all(
                nobody_left if _is_unseen(wait) else key_of(standing, wait) in hopeless
                for wait in standing.waits
            )
        }
        if still_stuck == stuck:
            break
        stuck = still_stuck
    return stuck


def _cannot_help(standing: Standing) -> bool:
    """A rank with a way out is among the stuck only while we ask what would be without it."""
    return standing.blocked or bool(standing.way_out)


def _is_unseen(wait: Wait) -> bool:
    return wait.kind is WaitKind.UNKNOWN


def _may_be_stuck(standing: Standing, now: float) -> bool:
    at_rest = standing.activity is Activity.IDLE and not standing.sending
    return (
        is_waiting(standing)
        and standing.in_wait
        and standing.activity is not Activity.ENDED
        and now - standing.wait_at >= SETTLED_AFTER
        and not all(map(_is_unseen, standing.waits))  # it may wait for somebody outside the job
        and not any(is_conjecture(wait, standing.recorder_problem) for wait in standing.waits)
        and (
            at_rest or all(each.on_device or each.kind is WaitKind.INIT for each in standing.waits)
        )
    )
