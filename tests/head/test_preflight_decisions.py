"""The check before the script, and restarts that nothing has forced."""

import signal

import pytest

from safelaunch_agent.model.events import HeadGone, Signalled
from safelaunch_agent.model.instructions import OrderRank
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.model.rank_messages import AsksForStop, CallsMade, Order
from simulated_job import SimulatedJob


def history(node):
    return ["check" if each.checking else "script" for each in node.placements]


def succeed(*nodes):
    for node in nodes:
        node.exit()


@pytest.mark.parametrize(("check", "exit_code"), [(Check.FIRST, 1), (Check.ONLY, 0)])
def test_a_head_that_is_lost_after_the_check_and_before_the_script(check, exit_code):
    job = SimulatedJob(check=check)
    head, other = job.nodes
    head.sweeps_at_once = False
    succeed(head, other)
    other.handle(HeadGone())
    assert other.verdict.exit_code == exit_code
    assert not exit_code or other.verdict.root_cause.host == "node0"


def test_a_node_that_joins_during_the_check_waits_and_is_checked_in_its_turn():
    job = SimulatedJob(size=2, most=3, check=Check.FIRST, last_call=1)
    job.wait(2)
    late = job.join()
    job.wait(10)
    assert history(job.nodes[0]) == ["check"] and job.nodes[0].alive
    succeed(*job.nodes[:2])
    succeed(*job.nodes)
    assert history(late) == ["check", "script"]


@pytest.mark.parametrize("most", [2, 3], ids=["a spare", "elastic"])
def test_a_node_that_fails_its_check_is_dropped_if_the_job_can_do_without_it(most):
    job = SimulatedJob(size=2, most=most, present=3, check=Check.FIRST)
    head, unfit, other = job.nodes
    unfit.exit(1)
    succeed(head, other)
    succeed(head, other)
    assert job.exit_codes == [0, 1, 0] and history(head) == ["check", "check", "script"]
    assert "warning: going on without a node that failed its check: rank 1" in job.notices[0]


def test_when_one_node_is_preempted_every_rank_is_asked_to_stop():
    job = SimulatedJob(size=1, most=2, present=2)
    for node in job.nodes:
        node.say(AsksForStop())
    job.nodes[1].handle(Signalled(signal.SIGTERM))
    for node in job.nodes:
        node.say(CallsMade(7))
    for node in job.nodes:
        assert node.alive and node.was_told(OrderRank)[-1] == OrderRank(0, Order.STOP_AT_CALL, 8)
    succeed(*job.nodes)
    assert job.exit_codes == [None, 143] and len(job.nodes[0].placements) == 2
