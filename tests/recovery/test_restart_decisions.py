"""What follows an attempt."""

import pytest

from safelaunch_agent.model.checkpoints import CheckpointsSeen, Torn
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.recovery.cures import Cure
from safelaunch_agent.recovery.next_step import EndedAttempt, TrackRecord, decide
from safelaunch_agent.recovery.policy import Policy
from simulated_job import SimulatedJob

CRASH = Incident(Cause.RANK_FAILED, "node1", "raised", rank=1)
LOST = Incident(Cause.NODE_LOST, "node1", "was silent")
BROKEN = Incident(Cause.NODE_BROKEN, "node1", "survived SIGKILL")
STOPPED = Incident(Cause.SIGNAL, "node0", "got SIGTERM", 143)
ASKED = Incident(Cause.RESTART_REQUESTED, "node0", "was asked")
FREE, COUNTED, WITHOUT_CULPRIT = (False, False), (True, False), (False, True)


def ended(cause, incidents=(), check=Check.NONE, **more):
    return check, EndedAttempt(cause, incidents, check is not Check.NONE, restarts=2, **more)


@pytest.mark.parametrize(
    ("attempt", "restarts_left", "expected"),
    [
        (ended(None), 1, None),
        (ended(CRASH), 1, COUNTED),
        (ended(CRASH), 0, CRASH),
        (ended(CRASH, [CRASH, BROKEN]), 1, CRASH),
        (ended(CRASH, [CRASH, STOPPED]), 1, CRASH),
        (ended(ASKED), 0, FREE),
        (ended(ASKED, [ASKED, STOPPED]), 1, STOPPED),
        (ended(LOST, can_replace_nodes=True), 0, FREE),
        (ended(LOST), 1, COUNTED),
        (ended(None, check=Check.ONLY), 1, None),
        (ended(None, check=Check.FIRST), 0, FREE),
        (ended(CRASH, check=Check.FIRST), 1, CRASH),
        (ended(CRASH, check=Check.FIRST, can_lose_culprit=True), 0, WITHOUT_CULPRIT),
        (ended(CRASH, check=Check.ONLY, can_lose_culprit=True), 1, CRASH),
        (ended(ASKED, [ASKED, STOPPED], Check.FIRST, stop_requested=True), 1, STOPPED),
        (ended(LOST, check=Check.FIRST, can_replace_nodes=True), 0, FREE),
    ],
)
def test_the_next_step(attempt, restarts_left, expected):
    check, attempt = attempt
    step = decide(Policy(2, 2, 2 + restarts_left, check), attempt)
    found = (step.counts, step.cure is Cure.DROP_NODE) if step.cure.goes_on else step.cause
    assert found == expected


@pytest.mark.parametrize(
    ("is_taken", "no_requeue", "cure"),
    [(True, "", Cure.REQUEUE), (True, "it is forbidden", Cure.SWAP), (False, "", Cure.SWAP)],
)
def test_no_attempt_starts_under_a_batch_script_that_slurm_will_kill(is_taken, no_requeue, cure):
    policy = Policy(2, 2, recovers=True, no_requeue=no_requeue)
    record = TrackRecord([], 2, {"node2", "node3"}, {"node1": LOST}, is_batch_host_taken=is_taken)
    assert decide(policy, EndedAttempt(LOST, record=record)).cure is cure


@pytest.mark.parametrize(("age", "is_named"), [(1, True), (60, False)])
def test_a_step_with_fewer_files_is_whole_if_the_job_has_trained_on(age, is_named):
    job = SimulatedJob(size=1)
    job.checkpoints = CheckpointsSeen(1, torn=(Torn("/out/step-3", 1, age, missing=("best.pt",)),))
    job.wait(100)
    job.nodes[0].exit(1)
    assert ("may have been cut off in /out/step-3" in job.verdict.describe()) == is_named
