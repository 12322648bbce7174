"""What follows an attempt."""

import pytest

from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.recovery.restarts import EndedAttempt, Restart, decide

CRASH = Incident(Cause.RANK_FAILED, "node1", "raised", rank=1)
LOST = Incident(Cause.NODE_LOST, "node1", "was silent")
BROKEN = Incident(Cause.NODE_BROKEN, "node1", "survived SIGKILL")
STOPPED = Incident(Cause.SIGNAL, "node0", "got SIGTERM", 143)
ASKED = Incident(Cause.RESTART_REQUESTED, "node0", "was asked")
FREE, COUNTED, WITHOUT_CULPRIT = (False, False), (True, False), (False, True)


@pytest.mark.parametrize(
    ("attempt", "restarts_left", "expected"),
    [
        (EndedAttempt(None), 1, None),
        (EndedAttempt(CRASH), 1, COUNTED),
        (EndedAttempt(CRASH), 0, CRASH),
        (EndedAttempt(CRASH, [CRASH, BROKEN]), 1, CRASH),
        (EndedAttempt(CRASH, [CRASH, STOPPED]), 1, CRASH),
        (EndedAttempt(ASKED), 0, FREE),
        (EndedAttempt(ASKED, [ASKED, STOPPED]), 1, STOPPED),
        (EndedAttempt(LOST, can_replace_nodes=True), 0, FREE),
        (EndedAttempt(LOST), 1, COUNTED),
        (EndedAttempt(None, check=Check.ONLY), 1, None),
        (EndedAttempt(None, check=Check.FIRST), 0, FREE),
        (EndedAttempt(CRASH, check=Check.FIRST), 1, CRASH),
        (EndedAttempt(CRASH, check=Check.FIRST, can_lose_culprit=True), 0, WITHOUT_CULPRIT),
        (EndedAttempt(CRASH, check=Check.ONLY, can_lose_culprit=True), 1, CRASH),
        (EndedAttempt(ASKED, [ASKED, STOPPED], Check.FIRST, stop_requested=True), 1, STOPPED),
        (EndedAttempt(LOST, check=Check.FIRST, can_replace_nodes=True), 0, FREE),
    ],
)
def test_the_next_step(attempt, restarts_left, expected):
    step = decide(attempt, restarts=2, max_restarts=2 + restarts_left)
    assert ((step.counts, step.without_culprit) if isinstance(step, Restart) else step) == expected
