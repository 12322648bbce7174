"""Decides whether a job that makes no progress is to be ended: on a proof, or by the user's limit.

A group's timeout is torch's to keep. gloo counts it anew for each peer and each step of a
collective, and NCCL's may be extended, so a healthy wait can last many times as long.
"""

from msgspec.structs import replace

from safelaunch_agent.diagnosis.hangs import rank_wording
from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.diagnosis.hangs.shared_waits import is_waiting
from safelaunch_agent.diagnosis.hangs.stall_wording import describe_blind_spots, incident_of
from safelaunch_agent.diagnosis.hangs.stalls import Stall
from safelaunch_agent.diagnosis.hangs.wrong_arguments import find_wrong_init
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.rank_snapshot import FINISHED, Activity, RankSnapshot
from safelaunch_agent.model.timeouts import Timeouts

SEE_INSIDE = "to see who waits where, run a Python that has safelaunch, without --no-instrument"
QUIET = (Activity.IDLE, Activity.ON_GPU, Activity.FROZEN, Activity.IN_KERNEL, Activity.IN_DEBUGGER)


def find_breach(
    job: JobSnapshot, stalls: list[Stall], timeouts: Timeouts, excused: float
) -> Incident | None:
    """No time before `excused` counts for `--hang-timeout`."""
    limit, ended = timeouts.hang, f"the job {'would be' if timeouts.only_warns else 'was'} ended"
    no_progress = f"{ended} after {limit:g} s without progress (--hang-timeout)"
    for stall in stalls:
        if stall.proven:
            return incident_of(stall, job, f"{ended} as a deadlock: these waits can never end")
        if job.now - max(stalled_since(stall, job), excused) >= limit:
            return incident_of(stall, job, no_progress)
    if overdue := _overdue_section(job, stalls, ended):
        return overdue
    idlers, since = find_idlers(job, stalls)
    if idlers and job.now - max(since, excused) >= limit:
        return describe_idlers(idlers, job, no_progress)
    return None


def stalled_since(stall: Stall, job: JobSnapshot) -> float:
    """The last moment at which any of its ranks made progress."""
    if not stall.roots <= job.ranks.keys():
        return job.now
    moments = [stall.since]
    for snapshot in map(job.rank, stall.waiters | stall.roots):
        moments.append(job.now if _has_own_limit(snapshot) else snapshot.progress_at)
        if not snapshot.initialised and not snapshot.waits:
            moments.append(snapshot.work_at)
    return max(moments)


def find_idlers(job: JobSnapshot, stalls: list[Stall]) -> tuple[list[int], float]:
    """Ranks that nobody waits for, and that have been idle since the moment given.

    One that idles while others work may be a server or a spare, unless it has called `heartbeat()`.
    """
    involved = {rank for stall in stalls for rank in stall.waiters | stall.roots}
    running = [each for each in job.ranks.values() if each.activity not in FINISHED]
    quiet = {
        each.rank: max(each.progress_at, each.work_at)
        for each in running
        if each.activity in QUIET and not _has_own_limit(each) and not is_waiting(each)
    }
    idlers = [rank for rank in quiet if rank not in involved and not job.rank(rank).returned]
    if any(map(_has_own_limit, running)):  # the others may be polling for its checkpoint
        return [], job.now
    if fallen_silent := [rank for rank in idlers if job.rank(rank).calls_heartbeat]:
        first = min(quiet[rank] for rank in fallen_silent)
        return [rank for rank in fallen_silent if quiet[rank] <= first + 1], first
    if len(job.ranks) == job.world_size and len(quiet) == len(running):
        # A GPU may wait for the others in an operation that we cannot see.
        off_gpu = [rank for rank in idlers if job.rank(rank).activity is not Activity.ON_GPU]
        return off_gpu or idlers, max(quiet.values(), default=job.now)
    return [], job.now


def describe_idlers(ranks: list[int], job: JobSnapshot, why: str) -> Incident:
    found = find_wrong_init(job) or _describe_idleness(ranks, job)
    return found.adding(why) if why else found


def _describe_idleness(ranks: list[int], job: JobSnapshot) -> Incident:
    odd, *others = places = rank_wording.by_place(ranks, job)
    first = odd[0]
    if len(ranks) == 1:
        whom, subject = "it", "it is"
    else:
        whom, subject = "them", f"rank {first} is" if others else "each is"
    what = f"made no progress, though nobody waits for {whom}; "
    what += rank_wording.describe_activity(first, job, subject)
    advice = rank_wording.advice_for(first, job)
    if all(job.rank(rank).inits is None for rank in ranks):
        what, advice = "made no progress, as far as it shows from outside", SEE_INSIDE
    stood = (f"stood{job.place(each[0]) or ' at an unknown line'}" for each in places)
    return Incident(
        Cause.HANG,
        job.hosts(ranks),
        what,
        frames=rank_wording.frames_of(first, job),
        details=(
            *(rank_wording.describe_places(places, stood) if others else ()),
            *rank_wording.describe_circumstances(first, job),
            *describe_blind_spots(job),
        ),
        advice=advice,
    ).blaming(ranks)


def _has_own_limit(snapshot: RankSnapshot) -> bool:
    return snapshot.section is not None and snapshot.section.timeout is not None


def _overdue_section(job: JobSnapshot, stalls: list[Stall], ended: str) -> Incident | None:
    overdue = [(each, each.overdue) for each in job.ranks.values() if each.overdue]
    if not overdue:
        return None
    snapshot, section = min(overdue, key=lambda pair: is_waiting(pair[0]))
    rank, what = snapshot.rank, f"section {section.name!r} took more than {section.timeout:g} s"
    for stall in stalls:
        if rank in stall.waiters:
            return incident_of(stall, job, f"{ended} because rank {rank}'s {what}")
    waited_for = (incident_of(each, job, "") for each in stalls if rank in each.roots)
    return replace(
        next(waited_for, Incident(Cause.HANG, "", "")),
        host=job.hosts([rank]),
        what=f"its {what}; {rank_wording.describe_activity(rank, job)}",
        rank=rank,
        suspects=(),
        frames=rank_wording.frames_of(rank, job),
        details=(),
        advice="see what that line waits for, or give the section a longer timeout",
    )
