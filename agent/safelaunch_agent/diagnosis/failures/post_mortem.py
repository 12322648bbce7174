"""Completes the root cause once all ranks have ended: the true culprit, its victims, the cure."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from safelaunch_agent.diagnosis.failures import disagreements, gpu_health, shortages
from safelaunch_agent.diagnosis.failures.advice import advice_for
from safelaunch_agent.diagnosis.failures.root_cause import CONSEQUENCES
from safelaunch_agent.diagnosis.failures.stop_wording import describe_stop
from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.diagnosis.hangs.shared_waits import SharedWait
from safelaunch_agent.diagnosis.hangs.stall_wording import incident_of
from safelaunch_agent.diagnosis.hangs.stalls import find_stalls, judge_alone
from safelaunch_agent.diagnosis.hangs.wrong_arguments import find_wrong_init
from safelaunch_agent.model.error_kinds import BACKENDS_ERRORS
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.waits import Wait, from_spans
from safelaunch_agent.model.wording import numbered, size, some_of


class Stop(NamedTuple):
    """How things stood when the head began to stop the attempt."""

    time: float
    standing_warning: str = ""


def explain(
    cause: Incident,
    known: Sequence[Incident],
    nodes: Sequence[NodeSnapshot],
    now: float,
    has_restarts: bool = False,
    stop: Stop | None = None,
    checking: bool = False,
) -> Incident:
    if cause.cause in (Cause.BAD_INPUT, Cause.PAUSED):
        return cause
    if cause.cause is Cause.SIGNAL:
        return _add_left_in_shm(describe_stop(cause, nodes, *stop or Stop(now)), nodes)
    if checking and cause.exception == "SystemExit":  # our own program has said all, and the mend
        return replace(cause, what=cause.what.removeprefix("SystemExit: "), frames=())
    job = JobSnapshot(nodes, now)
    job.add_last_frames(known)
    if other_model := disagreements.between_models(cause, job):
        cause = replace(other_model, exit_code=cause.exit_code)
    elif cause.cause is not Cause.HANG:
        cause = _look_deeper(cause, known, nodes, job)
        cause = replace(cause, advice=advice_for(cause, has_restarts))
    return _add_left_in_shm(gpu_health.add_to(shortages.add_to(cause, nodes), nodes), nodes)


def _look_deeper(
    cause: Incident, known: Sequence[Incident], nodes: Sequence[NodeSnapshot], job: JobSnapshot
) -> Incident:
    if deeper := (
        _blame_for_timeout(cause, job)
        or _blame_for_init(cause, job)
        or _blame_for_abort(cause, known, job)
        or disagreements.between_errors(cause, known, job)
    ):
        return replace(deeper, exit_code=cause.exit_code, message=cause.message)
    cause = disagreements.behind_relayed(cause, known, job)
    place = cause.origin.place if cause.origin else None
    raised = [f"it was raised {place.inside}"] if place and place.within and cause.exception else []
    return replace(
        cause,
        frames=cause.frames or _last_place(cause.rank, job),
        details=(*raised, *cause.details),
        affected=_describe_victims(cause, known, nodes),
    )


def _blame_for_init(cause: Incident, job: JobSnapshot) -> Incident | None:
    """For an error that came from that call, from a peer, or from the backend."""
    wrong = find_wrong_init(job)
    if wrong is None or cause.rank is None:
        return None
    in_init = not job.rank(cause.rank).initialised and bool(job.rank(cause.rank).inits)
    if not (in_init or cause.cause in CONSEQUENCES or BACKENDS_ERRORS.search(cause.message)):
        return None
    kind = Cause.RANK_FAILED
    return replace(wrong, cause=kind, details=(f"rank {cause.rank} then failed: {cause.what}",))


def _last_place(rank: int | None, job: JobSnapshot) -> tuple[Frame, ...]:
    """Once its script has returned, a rank's stack shows only the interpreter's way out."""
    return () if rank is None or job.rank(rank).returned else job.frames(rank)


def _blame_for_timeout(cause: Incident, job: JobSnapshot) -> Incident | None:
    """The rank that torch gave up on, rather than the one on which it gave up."""
    impatient = {rank for rank, each in job.ranks.items() if each.timed_out}
    if cause.cause not in CONSEQUENCES and cause.rank not in impatient:
        return None
    for stall in find_stalls(job):
        if ranks := stall.waiters & impatient:
            return incident_of(stall, job, f"torch's timeout fired on {numbered('rank', ranks)}")
    return None


def _blame_for_abort(
    cause: Incident, known: Sequence[Incident], job: JobSnapshot
) -> Incident | None:
    """gloo aborts a rank that is sent more than it expects, so that rank can tell us nothing."""
    aborted = [rank for rank, each in job.ranks.items() if each.aborted]
    calls = {
        rank: each.last_call
        for rank, each in job.ranks.items()
        if each.last_call and each.last_call.payload_size
        if not each.aborted and cause.rank in from_spans(each.last_call.members, job.world_size)
    }
    if cause.rank not in aborted or not calls:
        return None
    # The collective is the one whose sizes differ, or else the one that most have reached.
    rivals: dict[object, dict[int, Wait]] = {}
    for rank, wait in calls.items():
        rivals.setdefault((wait.group, wait.sequence), {})[rank] = wait
    present = max(rivals.values(), key=lambda waits: (len(_sizes(waits)), len(waits)))
    assumed = min(present.values(), key=lambda wait: wait.payload_size or 0)
    if len(_sizes(present)) == 1:
        assumed = replace(assumed, payload="less, it seems", payload_size=0)
    origins = {each.rank: each.origin for each in known}
    present |= {rank: replace(assumed, origin=origins.get(rank)) for rank in aborted}
    why = f"gloo aborted {numbered('rank', aborted)}, as it does when the sizes differ"
    found = incident_of(judge_alone(SharedWait(assumed, present), job), job, why)
    return replace(found, frames=found.frames or cause.frames)


def _sizes(waits: dict[int, Wait]) -> set[int | None]:
    return {wait.payload_size for wait in waits.values()}


def _describe_victims(
    cause: Incident, known: Sequence[Incident], nodes: Sequence[NodeSnapshot]
) -> str:
    blamed = {None, cause.rank, *cause.suspects}
    others = {each.rank: each for each in known if each.rank not in blamed}
    cut_off = {rank: each for rank, each in others.items() if each.cause is Cause.LOST_PEER}
    failed = {rank for rank, each in others.items() if each.cause not in CONSEQUENCES}
    ends = [end for node in nodes for end in node.status.ends if end.rank not in blamed]
    stopped = {end.rank for end in ends if end.returncode} - set(cut_off) - failed
    alike = {rank for rank in failed if cause.exception and others[rank].what == cause.what}
    finished = {end.rank for end in ends if end.returncode == 0 and cause.cause is Cause.LEFT_EARLY}
    place = next((f" at {each.frames[-1]}" for each in cut_off.values() if each.frames), "")
    fates: dict[str, Collection[int | None]] = {
        "finished too": finished,
        "raised the same error": alike,
        "failed as well": failed - alike,
        f"lost a peer{place}": cut_off,
        "had to be stopped": stopped,
    }
    return "; ".join(
        f"{numbered('rank', (rank for rank in ranks if rank is not None))} {what}"
        for what, ranks in fates.items()
        if ranks
    )


def _add_left_in_shm(cause: Incident, nodes: Sequence[NodeSnapshot]) -> Incident:
    """The files of the node that has most, and the names of the other nodes."""
    left = {node.host: node.status.left_in_shm for node in nodes if node.status.left_in_shm}
    if not left:
        return cause
    worst, *others = sorted(left, key=lambda host: -sum(file.size for file in left[host]))
    files = some_of(f"{file.name} ({size(file.size)})" for file in left[worst])
    lines = [f"left in /dev/shm on {worst} by the job, and now unused: {files}"]
    lines += [f"/dev/shm has such files on {some_of(others)} too"] if others else []
    return cause.adding(*lines)
