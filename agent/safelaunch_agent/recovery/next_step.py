"""What follows an attempt, for every kind of job: `decide` goes from its history to one step.

Without `--recover` a failure is only counted against `--max-restarts`. With it, a failure that a
cure could help is judged by those before it. `time_limit.py` has the last word on a requeue, since
that depends on what SLURM says once the job has ended.
"""

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from safelaunch_agent.model.checkpoints import Torn
from safelaunch_agent.model.incidents import PLANNED, STOP_AT_LIMIT, Cause, Incident
from safelaunch_agent.model.job_history import Failure
from safelaunch_agent.model.job_spec import Check, JobSpec
from safelaunch_agent.recovery import blame, cures
from safelaunch_agent.recovery.blame import Blame, Finding, Ground
from safelaunch_agent.recovery.cures import Cure
from safelaunch_agent.recovery.policy import Policy

MEMBERSHIP_CHANGES = {Cause.NODE_JOINED, Cause.NODE_LEFT, Cause.NODE_LOST}
NO_FAILURES = {*MEMBERSHIP_CHANGES, Cause.RESTART_REQUESTED, Cause.PAUSED}
NO_USE_RESTARTING = {Cause.BAD_INPUT, Cause.SIGNAL, Cause.NODE_BROKEN}


@dataclass(frozen=True)
class TrackRecord:
    """What `--recover` knows beside the attempt's root cause."""

    failures: Sequence[Failure]  # the last is this attempt's
    size: int  # how many nodes the attempt had
    fit_nodes: Collection[str]  # spares included
    losses: Mapping[str, Incident] = field(default_factory=dict)  # of the attempt's nodes, by name
    common_loss: Incident | None = None  # they have all gone at once
    has_run: bool = True  # ranks have started, on some node or in an earlier attempt
    is_batch_host_taken: bool = False  # SLURM has set it DOWN, and yet the head still runs


@dataclass(frozen=True)
class EndedAttempt:
    cause: Incident | None  # None after a success
    incidents: Sequence[Incident] = ()
    checking: bool = False  # it ran the check, and not the script
    restarts: int = 0  # those that have counted so far
    stop_requested: bool = False
    all_checked: bool = True  # the nodes of the next attempt have passed the check
    can_replace_nodes: bool = False  # the job is elastic, or has a spare
    short_for_good: bool = False  # too few nodes are left, and no other can come
    can_lose_culprit: bool = False  # enough nodes are left without the one that failed its check
    veto: Incident | None = None  # ranks of this attempt may still be running
    cut: Incident | None = None  # the verdict in place of a success
    is_limit_near: bool = False  # the time limit's warning has come
    has_progressed: bool = False  # in this allocation, for all that we know
    failed_on: Torn | None = None
    may_set_aside: bool = False  # that one, which has not been tried before
    record: TrackRecord | None = None


class Lack(enum.Enum):
    """What the job lacks, so that it ends or is requeued."""

    NODES = enum.auto()  # and none can join
    SPARE = enum.auto()
    STEP = enum.auto()
    BATCH_HOST = enum.auto()
    RESTARTS = enum.auto()
    TIME = enum.auto()
    PROGRESS = enum.auto()  # in a whole allocation


@dataclass(frozen=True)
class NextStep:
    cure: Cure
    cause: Incident | None  # if the job ends, its root cause
    counts: bool = False  # against --max-restarts
    lack: Lack | None = None
    pause: float = 0.0  # before the next attempt
    finding: Finding | None = None  # if the failure has been judged
    failure: Failure | None = None  # if it is to count in later judgements
    set_aside: Torn | None = None  # before the next attempt


def decide(policy: Policy, attempt: EndedAttempt) -> NextStep:
    cause, record = attempt.cause, attempt.record
    if cause and record and _is_to_be_judged(policy, attempt, cause, record):
        step = _cure(policy, attempt, cause, record)
        # SLURM kills the batch script when its host next registers, and tells no other node. The
        # ranks would get no time to save, and a job that was just ending would keep its nodes.
        if record.is_batch_host_taken and step.cure.goes_on and policy.may_requeue:
            step = replace(step, cure=Cure.REQUEUE, lack=Lack.BATCH_HOST)
    else:
        step = (_after_check if attempt.checking else _after_script)(policy, attempt)
        if cause and step.cure.goes_on and attempt.short_for_good:
            step = NextStep(Cure.STOP, cause, lack=Lack.NODES)
    if attempt.veto and step.cure.goes_on:
        return replace(step, cure=Cure.STOP, cause=attempt.veto)
    if attempt.is_limit_near and step.cure.goes_on and step.cause:
        return _at_time_limit(policy, attempt, step, step.cause)
    return step


def cause_if_put_off(cause: Incident) -> Incident:
    """A planned restart that is left to the next allocation is a pause, and no failure."""
    return STOP_AT_LIMIT if cause.cause in PLANNED else cause


def _at_time_limit(
    policy: Policy, attempt: EndedAttempt, step: NextStep, cause: Incident
) -> NextStep:
    """Another attempt would get nowhere, so it is left to the next allocation."""
    if cause.cause is not Cause.PAUSED:
        put_off = replace(step, cure=Cure.REQUEUE, cause=cause_if_put_off(cause), lack=Lack.TIME)
        return put_off if policy.may_requeue else step
    if attempt.has_progressed:
        return replace(step, cure=Cure.REQUEUE, lack=Lack.TIME)
    return replace(step, cure=Cure.STOP, lack=Lack.PROGRESS)


def without_attempt(policy: Policy, cause: Incident, lack: Lack | None) -> NextStep:
    """For a job that cannot start its next one. Another allocation may have what it lacks."""
    return NextStep(Cure.REQUEUE if lack and policy.may_requeue else Cure.STOP, cause, lack=lack)


def seeks_cure(policy: Policy, incidents: Sequence[Incident], has_run: bool) -> bool:
    """Ranks that cannot start are their node's fault only if they have started elsewhere."""
    causes = {each.cause for each in incidents}
    is_final = Cause.SIGNAL in causes or (Cause.BAD_INPUT in causes and not has_run)
    return policy.recovers and not is_final


def meets_again(spec: JobSpec, restarts: int, cause: Incident) -> int | None:
    """After a node has lost its head: the restarts used up, if it is to look for another.

    As for any loss, it is free if the job is elastic.
    """
    rendezvous = spec.rendezvous
    if cause.cause is Cause.CUT_SHORT or not rendezvous.outlives_head:
        return None
    if rendezvous.is_elastic:
        return restarts
    return restarts + 1 if restarts < spec.max_restarts else None


def _after_script(policy: Policy, attempt: EndedAttempt) -> NextStep:
    cause = attempt.cause
    if cause is None:
        return NextStep(Cure.STOP, attempt.cut)
    if final := [each for each in attempt.incidents if each.cause in NO_USE_RESTARTING]:
        return NextStep(Cure.STOP, final[0] if cause.cause in NO_FAILURES else cause)
    if cause.cause in (Cause.RESTART_REQUESTED, Cause.PAUSED):  # the limit may have grown
        return NextStep(Cure.RESTART, cause)
    if cause.cause in MEMBERSHIP_CHANGES and attempt.can_replace_nodes:
        return NextStep(Cure.REGROUP, cause)
    if attempt.restarts < policy.max_restarts:
        return NextStep(Cure.RESTART, cause, counts=True)
    return NextStep(Cure.STOP, cause)


def _after_check(policy: Policy, attempt: EndedAttempt) -> NextStep:
    cause = attempt.cause
    if attempt.stop_requested and cause and cause.cause in NO_FAILURES:
        signals = (each for each in attempt.incidents if each.cause is Cause.SIGNAL)
        return NextStep(Cure.STOP, next(signals, cause))
    if policy.check is Check.ONLY or attempt.stop_requested:
        return NextStep(Cure.STOP, cause or attempt.cut)
    if cause is None:
        return NextStep(Cure.START_SCRIPT if attempt.all_checked else Cure.CHECK_AGAIN, None)
    replaceable = cause.cause in MEMBERSHIP_CHANGES and attempt.can_replace_nodes
    if replaceable or cause.cause is Cause.RESTART_REQUESTED:
        return NextStep(Cure.CHECK_AGAIN, cause)
    return NextStep(Cure.DROP_NODE if attempt.can_lose_culprit else Cure.STOP, cause)


def _is_to_be_judged(
    policy: Policy, attempt: EndedAttempt, cause: Incident, record: TrackRecord
) -> bool:
    has_failed = cause.cause not in PLANNED or bool(record.losses)
    wants_more = policy.check is not Check.ONLY
    return has_failed and wants_more and seeks_cure(policy, attempt.incidents, record.has_run)


def _cure(policy: Policy, attempt: EndedAttempt, cause: Incident, record: TrackRecord) -> NextStep:
    failure = None
    # Whatever else has failed beside a node that went, it says nothing about the code.
    if record.losses and record.common_loss:
        cause, finding = record.common_loss, Finding(Blame.NODE, Ground.OUT_OF_REACH)
    elif record.losses:
        if cause.cause not in (Cause.NODE_LOST, Cause.NODE_LEFT):
            cause = next(iter(record.losses.values()))
        finding = Finding(Blame.NODE, Ground.OUT_OF_SERVICE, tuple(record.losses))
    elif attempt.failed_on:
        return _after_torn_checkpoint(policy, attempt, cause, attempt.failed_on)
    else:
        failure, finding = record.failures[-1], blame.judge(record.failures)
    fit_nodes = () if finding.ground is Ground.OUT_OF_REACH else record.fit_nodes
    means = cures.Means(
        record.size,
        policy.min_nodes,
        len(set(fit_nodes) - set(finding.nodes)),
        restarts_left=attempt.restarts < policy.max_restarts,
        can_requeue=policy.may_requeue,
    )
    step = NextStep(cures.choose(finding, means), cause, finding=finding, failure=failure)
    if step.cure.goes_on:
        counts = finding.blame is not Blame.NODE
        return replace(step, counts=counts, pause=cures.pause_after(finding.outages))
    if finding.blame in (Blame.CODE, Blame.OUTAGE):
        return step
    return replace(step, lack=Lack.SPARE if finding.blame is Blame.NODE else Lack.RESTARTS)


def _after_torn_checkpoint(
    policy: Policy, attempt: EndedAttempt, cause: Incident, torn: Torn
) -> NextStep:
    step = NextStep(Cure.STOP, cause, finding=Finding(Blame.CHECKPOINT, Ground.TORN_CHECKPOINT))
    if not (policy.checkpoint_dir and attempt.may_set_aside and torn.can_be_set_aside):
        return step
    if attempt.restarts >= policy.max_restarts:
        return replace(step, lack=Lack.RESTARTS)
    return replace(step, cure=Cure.RESTART, counts=True, set_aside=torn)
