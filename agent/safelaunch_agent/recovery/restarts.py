"""Decides, once an attempt is over, whether another follows."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.job_spec import Check, JobSpec

MEMBERSHIP_CHANGES = {Cause.NODE_JOINED, Cause.NODE_LEFT, Cause.NODE_LOST}
NO_FAILURES = {*MEMBERSHIP_CHANGES, Cause.RESTART_REQUESTED}
NO_USE_RESTARTING = {Cause.BAD_INPUT, Cause.SIGNAL, Cause.NODE_BROKEN}
NONE_CAN_COME = "too few nodes are left for another attempt, and no other can join this job"


@dataclass(frozen=True)
class EndedAttempt:
    cause: Incident | None  # None after a success
    incidents: Sequence[Incident] = ()
    check: Check = Check.NONE  # NONE if it ran the script
    stop_requested: bool = False
    all_checked: bool = True  # the nodes of the next attempt have passed the check
    can_replace_nodes: bool = False  # the job is elastic, or has a spare
    short_for_good: bool = False  # too few nodes are left, and no other can come
    can_lose_culprit: bool = False  # enough nodes are left without the one that failed its check


@dataclass(frozen=True)
class Restart:
    notice: str
    counts: bool = False  # against --max-restarts
    without_culprit: bool = False


def decide(attempt: EndedAttempt, restarts: int, max_restarts: int) -> Restart | Incident | None:
    """If not a restart, the job's root cause; None is its success."""
    cause = attempt.cause
    is_check = attempt.check is not Check.NONE
    step = _after_check(attempt) if is_check else _after_script(attempt, restarts, max_restarts)
    if cause and isinstance(step, Restart) and attempt.short_for_good:
        return replace(cause, details=(*cause.details, NONE_CAN_COME))
    return step


def meets_again(spec: JobSpec, restarts: int, cause: Incident) -> int | None:
    """After a node has lost its head: the restarts used up, if it is to look for another.

    As for any loss, it is free if the job is elastic.
    """
    if cause.cause is Cause.CUT_SHORT:  # every script has ended well
        return None
    rendezvous = spec.rendezvous
    if not rendezvous.outlives_head:
        return None
    if rendezvous.min_nodes < rendezvous.max_nodes:
        return restarts
    return restarts + 1 if restarts < spec.max_restarts else None


def _after_script(
    attempt: EndedAttempt, restarts: int, max_restarts: int
) -> Restart | Incident | None:
    cause = attempt.cause
    if cause is None:
        return None
    if final := [each for each in attempt.incidents if each.cause in NO_USE_RESTARTING]:
        return final[0] if cause.cause in NO_FAILURES else cause
    if cause.cause is Cause.RESTART_REQUESTED:
        return Restart("restarting, as safelaunch-ctl has asked")
    if cause.cause in MEMBERSHIP_CHANGES and attempt.can_replace_nodes:
        return Restart(f"restarting with other nodes after {cause}")
    if restarts < max_restarts:
        notice = f"restart {restarts + 1} of {max_restarts} after {cause.in_full()}"
        return Restart(notice, counts=True)
    return cause


def _after_check(attempt: EndedAttempt) -> Restart | Incident | None:
    cause = attempt.cause
    if attempt.stop_requested and cause and cause.cause in NO_FAILURES:
        return next((each for each in attempt.incidents if each.cause is Cause.SIGNAL), cause)
    if attempt.check is Check.ONLY or attempt.stop_requested:
        return cause
    if cause is None:
        done = attempt.all_checked
        return Restart("starting the script" if done else "checking again with the new nodes")
    replaceable = cause.cause in MEMBERSHIP_CHANGES and attempt.can_replace_nodes
    if replaceable or cause.cause is Cause.RESTART_REQUESTED:
        return Restart(f"checking again after {cause}")
    if attempt.can_lose_culprit:
        notice = f"warning: going on without a node that failed its check: {cause}"
        return Restart(notice, without_culprit=True)
    return cause
