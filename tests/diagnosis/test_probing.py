from safelaunch_agent.model.events import StacksTaken, WorkSeen
from safelaunch_agent.model.instructions import Release, TakeStacks
from safelaunch_agent.model.rank_messages import (
    Arrived,
    Beat,
    Evidence,
    GroupProgress,
    Returned,
    ScriptError,
)
from safelaunch_agent.model.rank_snapshot import Activity
from safelaunch_agent.model.stacks import Frame, ThreadStack
from safelaunch_agent.model.waits import RecorderProblem, Wait, WaitKind
from simulated_job import SimulatedJob


def test_what_a_late_rank_does_is_still_known_when_its_peer_is_slow_to_report_a_timeout():
    job = SimulatedJob(size=1, ranks=2)
    (node,) = job.nodes
    wait = Wait(WaitKind.COLLECTIVE, "all_reduce", "0", "", ((0, 2, 1),), 1)
    for _ in range(8):
        node.say(Beat(0, waiting=True), 1)
        node.say(Evidence(waits=(wait,), in_wait=True), 1)
        node.say(Beat(0), 0)
        node.handle(WorkSeen(0, working=False))
        job.wait(1)
    for progress in (1, 2, 3):  # torch counts what has failed as completed
        node.say(Beat(progress), 1)
        job.wait(1)
    node.say(Returned(1, ScriptError("timed out")), 1)
    job.wait(3)
    (snapshot,) = job.machine.state.attempt.snapshots()
    assert snapshot.status.still_ranks[0].activity is Activity.IDLE


def hung_until_its_stacks_are_wanted():
    job = SimulatedJob(size=1, hang=8)
    (node,) = job.nodes
    while not any(each.fatal for each in node.was_told(TakeStacks)):
        assert job.now < 30
        node.say(Beat(0))
        node.handle(WorkSeen(0, working=False))
        job.wait(0.25)
    return job, node


def test_a_quick_look_stands_in_for_a_deep_one_that_takes_too_long():
    job, node = hung_until_its_stacks_are_wanted()
    main = ThreadStack("MainThread", (Frame("train.py", 4, "main"),))
    node.handle(StacksTaken(0, (main,), quick=True))
    job.wait(5)
    assert "train.py:4" in str(node.verdict.root_cause)


def test_a_quick_look_is_not_taken_for_the_answer_to_a_deep_one():
    job, node = hung_until_its_stacks_are_wanted()
    main = ThreadStack("MainThread", (Frame("train.py", 4, "main"),))
    child = ThreadStack("child process", main.frames, in_child=True, died_of="SIGSEGV")
    node.handle(StacksTaken(0, (main,), quick=True))
    node.handle(StacksTaken(0, (main, child)))
    job.wait(5)
    assert "SIGSEGV" in node.verdict.root_cause.in_full()


def test_a_recorder_that_is_slow_once_does_not_show_that_nothing_is_pending():
    job = SimulatedJob(size=1)
    (node,) = job.nodes
    groups = {"0": GroupProgress(1, False, False)}
    wait = Wait(WaitKind.COLLECTIVE, "all_reduce", "0", on_device=True)
    node.say(Arrived(1, exiting=False, pending=Evidence(True, 0, groups, (wait,))))
    node.say(Evidence(True, 0, groups, recorder_problem=RecorderProblem.TOO_SLOW))
    assert not node.was_told(Release)
    node.say(Evidence(True, 0, groups))
    assert node.was_told(Release)
