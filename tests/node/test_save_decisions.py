"""When a rank that is saving gets its signal."""

import signal

import pytest

from safelaunch_agent.model.events import Fault, SaveSeen, Signalled
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.instructions import SignalRank
from safelaunch_agent.model.stacks import Frame, ThreadStack
from safelaunch_agent.node.saves import is_saving
from simulated_job import TICK, SimulatedJob

TORCH = "/venv/lib/python3.11/site-packages/torch/serialization.py"


@pytest.mark.parametrize(
    ("function", "file", "on_main", "expected"),
    [
        ("save", TORCH, False, True),
        ("_save_checkpoint", TORCH, True, True),
        ("save_everything", "train.py", True, True),
        ("save_loop", "train.py", False, False),
        ("train_and_save", "train.py", True, False),
        ("_maybe_log_save_evaluate", TORCH, True, False),
        ("save_for_backward", TORCH, True, False),
    ],
)
def test_which_stacks_show_a_save(function, file, on_main, expected):
    idle, own = ThreadStack("idle", ()), ThreadStack("own", (Frame(file, 1, function),))
    assert is_saving([own, idle] if on_main else [idle, own]) == expected


def stopped_in_a_save(stop, saves_at, has_handler=False):
    """The job, and when rank 0 got its first signal."""
    job = SimulatedJob(size=2, shutdown=20)
    saver, other = job.nodes
    saver.writing[0], saver.has_handler = ("last.pt",) * saves_at(0), has_handler
    if stop == "failure":
        other.exit(1)
    elif stop == "planned":
        job.handle(Fault(Incident(Cause.RESTART_REQUESTED, "", "a restart was asked for")))
    else:
        saver.handle(Signalled(stop))
    while not saver.was_told(SignalRank):
        assert job.now < 60
        job.wait(TICK)
        saver.handle(SaveSeen(0, ("last.pt",) * saves_at(job.now), (), has_handler))
    return job, job.now


@pytest.mark.parametrize(
    ("stop", "has_handler", "signalled_at"),
    [
        ("failure", False, 6),
        ("failure", True, 6),
        ("planned", True, 6),
        (signal.SIGTERM, False, 6),
        (signal.SIGTERM, True, 0),
        (signal.SIGINT, False, 0),
    ],
)
def test_a_save_is_waited_for_unless_the_script_expects_the_signal(stop, has_handler, signalled_at):
    job, moment = stopped_in_a_save(stop, lambda now: now <= 5, has_handler)
    assert moment == signalled_at
    awaited = "waiting for rank 0 on node0 to finish saving last.pt, for up to 20 s"
    assert job.notices.count(awaited) == bool(signalled_at)


def test_with_no_save_the_signal_comes_at_once():
    assert stopped_in_a_save("failure", lambda now: False)[1] == 0


def test_a_gap_between_two_files_is_not_the_end():
    assert stopped_in_a_save("failure", lambda now: now <= 2 or 2.5 < now <= 5)[1] == 6


def test_a_script_that_hardly_rests_is_stopped_in_a_gap():
    job, moment = stopped_in_a_save("failure", lambda now: now % 1 != 0.5)
    assert moment == 18.5
    assert "saving" not in job.verdict.describe()


def test_a_save_that_takes_too_long_is_named():
    job, moment = stopped_in_a_save("failure", lambda now: True)
    assert moment == 20
    assert "rank 0 had not finished saving last.pt in time" in job.verdict.describe()


@pytest.mark.parametrize(("has_failed", "signalled_at"), [(False, 6), (True, 0)])
def test_the_peers_stay_for_a_saves_last_barrier_unless_one_has_failed(has_failed, signalled_at):
    job = SimulatedJob(size=3)
    saver, peer, third = job.nodes
    saver.writing[0] = ("last.pt",)
    third.exit(1) if has_failed else third.handle(Signalled(signal.SIGTERM))
    while not peer.was_told(SignalRank):
        job.wait(TICK)
        saver.handle(SaveSeen(0, ("last.pt",) * (job.now <= 5)))
    assert job.now == signalled_at


def test_a_silent_node_holds_a_stop_up_for_two_seconds():
    job = SimulatedJob(size=2)
    job.nodes[1].connected = False
    job.nodes[0].handle(Signalled(signal.SIGTERM))
    job.wait(2)
    assert job.nodes[0].was_told(SignalRank)
