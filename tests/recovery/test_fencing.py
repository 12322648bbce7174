"""A node that the head may have given up kills its ranks, and never lets them pass for finished."""

import signal

import pytest

from safelaunch_agent.model.events import HungUp, Signalled, WorkSeen
from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.instructions import SendStatus, SignalRank
from safelaunch_agent.model.messages import Directive, NodeInfo, Placement
from safelaunch_agent.model.phases import Phase
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.node.node import Node
from simulated_job import SimulatedJob


def test_the_kill_comes_with_its_cause_also_between_two_ticks():
    info = NodeInfo("id", "job", "node1", 1, 1, ranks=1)
    node = Node(info, "head", Timeouts(heartbeat=10), (), now=0)
    placement = Placement(0, 0, 0, "run", "node1", 1)
    node.handle([Directive(Phase.RUNNING, attempt=0, placement=placement, leased=True)], 0)

    orders = node.handle([WorkSeen(0, working=True, in_kernel=False, sending=False)], 14)

    assert SignalRank(0, signal.SIGKILL, False) in orders
    (status,) = [each.status for each in orders if isinstance(each, SendStatus)]
    assert [each.cause for each in status.incidents] == [Cause.NODE_LOST]


def cut_off(job, seconds):
    """Returns the signals that the rank behind the cut has had, which outlives all but SIGKILL."""
    node = job.nodes[1]
    node.stubborn, node.connected = {0}, False
    job.wait(seconds)
    return [each.number for each in node.was_told(SignalRank)]


@pytest.mark.parametrize(
    "shape",
    [{"max_restarts": 1}, {"size": 1, "most": 2, "present": 2}, {"present": 3}],
    ids=["restarts", "elastic", "a spare"],
)
def test_a_node_that_could_be_replaced_has_no_time_to_save(shape):
    assert cut_off(SimulatedJob(**shape), 64)[-1] == signal.SIGKILL


@pytest.mark.parametrize(
    "shape", [{}, {"max_restarts": 3, "agents": 2}], ids=["no restarts", "no node can come"]
)
def test_a_node_whose_loss_ends_the_job_has_its_time_to_save(shape):
    assert cut_off(SimulatedJob(**shape), 90) == [signal.SIGTERM]


def test_the_last_restart_ends_the_leases():
    job = SimulatedJob(max_restarts=1)
    job.nodes[0].exit(1)
    job.nodes[1].done.clear()
    assert cut_off(job, 90) == [signal.SIGTERM]


def test_a_spare_that_comes_after_the_cut_starts_no_attempt_beside_the_lost_ranks():
    job = SimulatedJob()
    cut_off(job, 10)
    spare = job.join()
    job.wait(60)
    assert job.nodes[1].alive and not spare.placements
    assert "may still be running" in spare.verdict.describe()


def test_a_node_that_leaves_keeps_its_long_grace_over_a_short_cut():
    job = SimulatedJob(size=1, most=2, present=2, shutdown=600)
    job.nodes[1].stubborn = {0}
    job.nodes[1].handle(Signalled(signal.SIGTERM))
    cut_off(job, 10)
    job.nodes[1].connected = True
    job.wait(500)
    assert job.nodes[1].alive and len(job.nodes[0].placements) == 1


def test_without_a_heartbeat_timeout_no_lease_ends_and_a_hang_up_proves_nothing():
    job = SimulatedJob(size=1, most=2, present=2, heartbeat=float("inf"))
    cut_off(job, 1)
    job.handle(HungUp("node1"))
    assert cut_off(job, 200) == [] and len(job.nodes[0].placements) == 1
