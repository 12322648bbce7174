"""From an attempt's incidents to what the history keeps of them; and a survivor's duty."""

import pytest
from msgspec.structs import replace

from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.job_history import Sign
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.recovery.batch_host import Duty, SlurmsView, duty_of_survivor
from safelaunch_agent.recovery.evidence import NodeRecord, failure_of

LINE = (Frame("train.py", 7, "step"),)
RAISED = Incident(Cause.RANK_FAILED, "a", "KeyError: 17", rank=0, frames=LINE)
ALSO_RAISED = Incident(Cause.FAILED_WHILE_STOPPING, "b", "KeyError: 4", rank=1, frames=LINE)
LOST_PEER = Incident(Cause.LOST_PEER, "b", "RuntimeError: Connection reset", rank=1)
ECC = replace(ALSO_RAISED, what="RuntimeError: CUDA error: uncorrectable ECC error encountered")
LINK = replace(RAISED, what="DistBackendError: NET/IB : Got completion with error 12")


def sum_up(cause, on_a=(), on_b=(), broken_gpu=""):
    nodes = NodeRecord("a", 0, range(1), on_a), NodeRecord("b", 1, range(1, 2), on_b, broken_gpu)
    return failure_of(cause, nodes, checking=False, progressed=False)


@pytest.mark.parametrize(
    ("failure", "nodes", "sign"),
    [
        (sum_up(RAISED, [RAISED], [LOST_PEER]), "a", Sign.NONE),
        (sum_up(RAISED, [RAISED], [ALSO_RAISED]), "ab", Sign.NONE),
        (sum_up(LOST_PEER, [], [LOST_PEER]), "", Sign.NONE),
        (sum_up(Incident(Cause.HANG, "b", "never arrived", rank=1)), "b", Sign.NONE),
        (sum_up(RAISED, [RAISED], [ECC]), "b", Sign.HARDWARE),
        (sum_up(RAISED, [RAISED], broken_gpu="GPU 3: it is lost"), "b", Sign.HARDWARE),
        (sum_up(LINK, [LINK]), "a", Sign.NONE),
        (
            sum_up(RAISED, [RAISED], [replace(ALSO_RAISED, exit_code=94)]),
            "b",
            Sign.SCRIPT_BLAMES_NODE,
        ),
    ],
)
def test_who_has_failed(failure, nodes, sign):
    assert ("".join(failure.nodes), failure.sign) == (nodes, sign)


def test_errors_are_the_same_by_their_type_and_line():
    def error(**fields):
        return sum_up(replace(RAISED, **fields)).error

    elsewhere = (Frame("train.py", 8, "step"),)
    assert error() == error(what="KeyError: 18") != error(what="OSError: 17")
    assert error() != error(frames=elsewhere)
    killed = {"what": "was killed by SIGKILL", "exit_code": 137}
    assert error(**killed) == error(**killed, frames=elsewhere)


@pytest.mark.parametrize(
    ("view", "duty"),
    [
        (SlurmsView("RUNNING", False, True, 0), Duty.WAIT),
        (SlurmsView("RUNNING", False, True, 0, "draining"), Duty.WAIT),
        (SlurmsView("RUNNING", False, True, 0, "allocated*"), Duty.REQUEUE),
        (SlurmsView("RUNNING", False, False, 0), Duty.REQUEUE),
        (SlurmsView("RUNNING", True, False, 0), Duty.LEAVE),
        (SlurmsView("COMPLETING", False, False, 9, "down"), Duty.REQUEUE),
        (SlurmsView("COMPLETING", False, False, 9), Duty.LEAVE),  # only the head was killed
        (SlurmsView("COMPLETING", False, False, 15, "down"), Duty.LEAVE),  # scancel, with no exec
    ],
)
def test_what_a_survivor_does(view, duty):
    assert duty_of_survivor(view) is duty
