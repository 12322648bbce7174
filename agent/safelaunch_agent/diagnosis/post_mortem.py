"""Completes the root cause once all ranks have ended: the true culprit, its victims, the cure."""

import signal
from collections.abc import Sequence

from msgspec.structs import replace

from safelaunch_agent.diagnosis.root_cause import CONSEQUENCES
from safelaunch_agent.diagnosis.scene import Scene
from safelaunch_agent.diagnosis.stall_wording import ADVICE, incident_of
from safelaunch_agent.diagnosis.stalls import Shape, find_stalls
from safelaunch_agent.protocol.detective import Testimony
from safelaunch_agent.protocol.incidents import Cause, Incident
from safelaunch_agent.protocol.standings import Activity, Standing, WaitKind
from safelaunch_agent.protocol.wording import numbered

CURES = {
    Cause.OUT_OF_MEMORY: "ask for more memory (--mem), or use fewer loader workers or ranks",
    Cause.NODE_LOST: ADVICE[Activity.UNREACHABLE],
    Cause.NODE_BROKEN: "exclude this node, and tell its administrator",
    Cause.STORE_DIED: "check the head's memory and its dmesg; --max-restarts rides this out",
    Cause.LEFT_EARLY: ADVICE[Activity.ENDED],
    Cause.LOST_PEER: "no rank failed by itself, so check the network between the nodes",
    Cause.TIMED_OUT: "check the network, or raise the group's timeout",
}
SIGNAL_CURES = {
    signal.SIGKILL: "no cgroup counted a memory kill; look in the node's dmesg for who sent it",
    signal.SIGSEGV: "suspect the native code that this line calls; `ulimit -c` keeps a core",
    signal.SIGBUS: "check that /dev/shm is not full, and that no mapped file has shrunk",
    signal.SIGABRT: "read the rank's last lines on stderr, where native code says why it aborts",
}
GENERAL_CURE = "start from the output of this rank; if the fault is transient, add --max-restarts"


def explain(
    cause: Incident, known: Sequence[Incident], nodes: Sequence[Testimony], now: float
) -> Incident:
    if cause.cause is Cause.SIGNAL:
        return replace(cause, what=f"{cause.what}; {_describe_stop(nodes)}")
    if cause.cause in (Cause.BAD_INPUT, Cause.HANG):
        return cause
    scene = Scene(nodes, now)
    if deeper := _blame_for_timeout(cause, scene) or _blame_for_abort(cause, scene):
        return replace(deeper, exit_code=cause.exit_code)
    struck = SIGNAL_CURES.get(cause.exit_code - 128)  # type: ignore[call-overload]
    general = GENERAL_CURE if cause.rank is not None else ""
    return replace(
        cause,
        frames=cause.frames or (() if cause.rank is None else scene.frames(cause.rank)),
        affected=_describe_victims(cause, known, nodes),
        advice=cause.advice or CURES.get(cause.cause) or struck or general,
    )


def _blame_for_timeout(cause: Incident, scene: Scene) -> Incident | None:
    """The rank that torch gave up on, rather than the one on which it gave up."""
    impatient = {rank for rank, each in scene.standings.items() if each.timed_out}
    if cause.cause not in CONSEQUENCES and cause.rank not in impatient:
        return None
    for stall in find_stalls(scene):
        if ranks := stall.waiters & impatient:
            return incident_of(stall, scene, f"torch's timeout fired on {numbered('rank', ranks)}")
    return None


def _blame_for_abort(cause: Incident, scene: Scene) -> Incident | None:
    """gloo aborts a rank that is sent more than it expects, so that rank can tell us nothing."""
    aborted = [each for each in scene.standings.values() if each.aborted]
    sized = [
        wait
        for each in scene.standings.values()
        for wait in each.waits[:1]
        if not each.aborted and wait.kind is WaitKind.COLLECTIVE and not wait.spins
        if wait.payload_size is not None
    ]
    if cause.rank is None or not scene.standing(cause.rank).aborted or not sized:
        return None
    shared = [
        wait for wait in sized if (wait.group, wait.sequence) == (sized[0].group, sized[0].sequence)
    ]
    assumed = min(shared, key=lambda wait: wait.payload_size or 0)
    if len({wait.payload_size for wait in shared}) == 1:
        assumed = replace(assumed, payload="less, it seems", payload_size=-1)
    for each in aborted:
        scene.standings[each.rank] = Standing(each.rank, waits=(assumed,), in_wait=True)
    why = f"gloo aborted {numbered('rank', (each.rank for each in aborted))} (SIGABRT)"
    for stall in find_stalls(scene):
        if stall.shape is Shape.MISMATCH:
            found = incident_of(stall, scene, f"{why}, as it does when sizes differ")
            return replace(found, frames=found.frames or cause.frames)
    return None


def _describe_victims(
    cause: Incident, known: Sequence[Incident], nodes: Sequence[Testimony]
) -> str:
    others = {each.rank: each for each in known if each.rank not in (None, cause.rank)}
    cut_off = {rank: each for rank, each in others.items() if each.cause is Cause.LOST_PEER}
    failed = {rank for rank, each in others.items() if each.cause not in CONSEQUENCES}
    ends = [end for node in nodes for end in node.status.ends if end.rank != cause.rank]
    stopped = {end.rank for end in ends if end.returncode} - set(cut_off) - failed
    place = next((f" at {each.frames[-1]}" for each in cut_off.values() if each.frames), "")
    return "; ".join(
        f"{numbered('rank', (rank for rank in ranks if rank is not None))} {what}"
        for ranks, what in [
            (failed, "failed as well"),
            (set(cut_off), f"lost a peer{place}"),
            (stopped, "had to be stopped"),
        ]
        if ranks
    )


def _describe_stop(nodes: Sequence[Testimony]) -> str:
    ends = [end for node in nodes for end in node.status.ends]
    killed = [end.rank for end in ends if end.returncode == -signal.SIGKILL]
    struck = [end.rank for end in ends if (end.returncode or 0) < 0]
    if killed:
        return f"{numbered('rank', killed)} had to be killed"
    if struck:
        return f"{numbered('rank', struck)} died of the signal"
    return "the ranks ended by themselves"
