"""From an attempt's incidents to what the history keeps of them; and a survivor's duty."""

import pytest
from msgspec.structs import replace

from safelaunch_agent.model.gpu_faults import GpuFault
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.job_history import Sign
from safelaunch_agent.model.slurm_states import QueueState
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.recovery.evidence import NodeRecord, failure_of
from safelaunch_agent.recovery.requeue import (
    Duty,
    SlurmsView,
    duty_of_survivor,
    pause_between_looks,
)

LINE = (Frame("train.py", 7, "step"),)
RAISED = Incident(Cause.RANK_FAILED, "a", "KeyError: 17", rank=0, frames=LINE, exception="KeyError")
ALSO_RAISED = replace(
    RAISED, cause=Cause.FAILED_WHILE_STOPPING, host="b", what="KeyError: 4", rank=1
)
LOST_PEER = Incident(Cause.LOST_PEER, "b", "RuntimeError: Connection reset", rank=1)
ECC = replace(ALSO_RAISED, what="CUDA error: uncorrectable ECC", gpu_fault=GpuFault.FAULTY_MEMORY)
AWAY = replace(RAISED, what="TimeoutError", from_outside=True)
STORE_DIED = Incident(Cause.STORE_DIED, "a", "the store's process ended")
LINK = replace(RAISED, what="NET/IB : Got completion", gpu_fault=GpuFault.NETWORK_LINK)


def sum_up(cause, on_a=(), on_b=(), broken_hardware="", checking=False):
    nodes = (
        NodeRecord("a", 0, range(1), on_a),
        NodeRecord("b", 1, range(1, 2), on_b, broken_hardware),
    )
    return failure_of(cause, nodes, checking, progressed=False)


@pytest.mark.parametrize(
    ("failure", "nodes", "sign"),
    [
        (sum_up(RAISED, [RAISED], [LOST_PEER]), "a", Sign.NONE),
        (sum_up(RAISED, [RAISED], [ALSO_RAISED]), "ab", Sign.NONE),
        (sum_up(LOST_PEER, [], [LOST_PEER]), "", Sign.OUTSIDE),
        (sum_up(AWAY, [AWAY], [LOST_PEER]), "a", Sign.OUTSIDE),
        (sum_up(RAISED, [RAISED], [replace(ALSO_RAISED, from_outside=True)]), "ab", Sign.NONE),
        (sum_up(AWAY, [replace(AWAY, exit_code=93)]), "a", Sign.SCRIPT_SAYS_STOP),
        (sum_up(AWAY, [AWAY], checking=True), "a", Sign.FAILED_CHECK),
        (sum_up(LOST_PEER, [], [LOST_PEER], checking=True), "", Sign.OUTSIDE),
        (sum_up(STORE_DIED, [STORE_DIED], checking=True), "a", Sign.NONE),
        (sum_up(Incident(Cause.HANG, "b", "never arrived", rank=1)), "b", Sign.NONE),
        (sum_up(RAISED, [RAISED], [ECC]), "b", Sign.HARDWARE),
        (sum_up(RAISED, [RAISED], broken_hardware="GPU 3: it is lost"), "b", Sign.HARDWARE),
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


def test_a_collectives_transport_is_told_from_a_ranks_own_connection():
    assert sum_up(LINK, [LINK]).in_transport and not sum_up(AWAY, [AWAY]).in_transport


def test_errors_are_the_same_by_their_type_and_line():
    def error(**fields):
        return sum_up(replace(RAISED, **fields)).error

    elsewhere = (Frame("train.py", 8, "step"),)
    assert error() == error(what="KeyError: 18") != error(what="OSError: 17", exception="OSError")
    assert error() != error(frames=elsewhere)
    killed = {"what": "was killed by SIGKILL", "exit_code": 137, "exception": ""}
    assert error(**killed) == error(**killed, frames=elsewhere)


@pytest.mark.parametrize(
    ("view", "duty"),
    [
        (SlurmsView(QueueState.RUNNING, False, True), Duty.WAIT),
        (SlurmsView(QueueState.RUNNING, False, True, batch_host_is_silent=True), Duty.REQUEUE),
        (SlurmsView(QueueState.RUNNING, False, False), Duty.REQUEUE),
        (SlurmsView(QueueState.RUNNING, True, False), Duty.LEAVE),
        (SlurmsView(QueueState.ENDING, False, False, killed_after_loss=1), Duty.REQUEUE),
        # Only the head was killed, long after some other node was lost.
        (SlurmsView(QueueState.ENDING, False, False, killed_after_loss=900), Duty.LEAVE),
        (SlurmsView(QueueState.ENDING, False, False), Duty.LEAVE),  # scancel, with no exec
    ],
)
def test_what_a_survivor_does(view, duty):
    assert duty_of_survivor(view) is duty


def test_thousands_of_survivors_stay_below_a_sites_usual_limit_of_two_requests_a_second():
    requests_per_look = 2
    assert sum(requests_per_look / pause_between_looks(turn) for turn in range(16384)) < 2


@pytest.mark.parametrize(
    ("fields", "stored"),
    [
        ({}, "KeyError at train.py:7 in step"),
        ({"exception": "", "exit_code": 94}, "exited with code 94 at train.py:7 in step"),
        ({"cause": Cause.HANG}, "hang at train.py:7 in step"),
        ({"cause": Cause.STORE_DIED}, "store died"),
    ],
)
def test_an_error_is_spelled_as_in_a_released_history(fields, stored):
    assert sum_up(replace(RAISED, **fields)).error == stored
