"""Rank blocks, restarts and elasticity, decided by the pure state machines."""

import signal

import pytest

from safelaunch_agent.model.events import Signalled
from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.rank_messages import Returned, ScriptError
from simulated_job import SimulatedJob


def order(job):
    running = [node for node in job.nodes if node.running and node.alive]
    return [node.info.host for node in sorted(running, key=lambda n: n.placements[-1].node_rank)]


def lose(job, node):
    node.running = False
    job.wait(job.timeouts.heartbeat + 6)  # a lease lasts a little longer


def test_ranks_and_role_ranks_come_in_consecutive_blocks_by_natural_order():
    job = SimulatedJob(size=3, present=1, ranks=2)
    job.join("node10", ranks=3)
    job.join("node9", ranks=1, role="reader")
    blocks = {
        node.info.host: (each.first_rank, each.world_size, each.first_role_rank, each.role_size)
        for node in job.nodes
        for each in node.placements
    }
    assert blocks == {"node0": (0, 6, 0, 5), "node9": (2, 6, 0, 1), "node10": (3, 6, 2, 5)}


def test_notices_about_missing_nodes_back_off_until_the_join_timeout():
    job = SimulatedJob(size=3, present=1, join=100)
    job.wait(101)
    assert job.notices == [
        "waiting for 2 of 3 nodes (here so far: node0), listening on node0:29400"
    ] * len([10, 30, 70])
    assert "gave up after waiting 100 s" in job.root_cause


def test_all_nodes_restart_together_and_share_one_budget():
    job = SimulatedJob(max_restarts=2)
    for culprit in (0, 1, 1):
        job.nodes[culprit].exit(7)
    for node in job.nodes:
        assert [each.restarts for each in node.placements] == [0, 1, 2]
    assert job.exit_codes == [7, 7]


def test_a_signal_ends_the_restarts():
    job = SimulatedJob(max_restarts=5)
    head, other = job.nodes
    head.stubborn = {0}
    other.exit(7)
    head.handle(Signalled(signal.SIGTERM))
    head.exit()
    assert job.exit_codes == [7, 7]


def test_an_elastic_job_waits_for_the_last_call_and_grows_for_free():
    job = SimulatedJob(size=1, most=3, last_call=30)
    job.wait(29)
    assert order(job) == []
    job.wait(2)
    job.join("nodeZ")
    job.wait(29)
    assert order(job) == ["node0"]
    job.wait(2)
    job.join("nodeA")
    assert order(job) == ["node0", "nodeZ", "nodeA"]
    assert [(each.attempt, each.restarts) for each in job.nodes[0].placements] == [
        (0, 0),
        (1, 0),
        (2, 0),
    ]


def test_a_newcomer_does_not_restart_a_job_that_is_ending():
    job = SimulatedJob(size=1, most=2, last_call=0)
    job.nodes[0].say(Returned(0))
    job.join()
    job.nodes[0].exit()
    assert job.exit_codes == [0, 0] and job.nodes[1].placements == []


def test_a_spare_steps_in_and_the_survivors_keep_their_order():
    job = SimulatedJob(size=3)
    job.join("a-spare")
    job.nodes[1].running = False
    job.nodes[2].say(Returned(1, ScriptError("closed by peer", Cause.LOST_PEER)))
    job.nodes[2].exit(1)
    lose(job, job.nodes[1])
    assert order(job) == ["node0", "node2", "a-spare"]


def test_a_spare_ends_with_the_jobs_verdict_or_leaves_alone():
    job = SimulatedJob()
    leaver, stayer = job.join(), job.join()
    leaver.handle(Signalled(signal.SIGTERM))
    assert job.exit_codes == [None, None, 143, None]
    job.nodes[1].exit(9)
    assert stayer.verdict.exit_code == 9


def test_a_signalled_node_leaves_an_elastic_job_but_the_head_takes_it_along():
    job = SimulatedJob(size=1, most=3, present=3)
    job.nodes[1].handle(Signalled(signal.SIGTERM))
    assert job.exit_codes == [None, 143, None] and order(job) == ["node0", "node2"]
    job.nodes[0].handle(Signalled(signal.SIGTERM))
    assert job.exit_codes == [143, 143, 143]


def test_below_the_minimum_the_job_waits_for_a_replacement_and_then_fails():
    job = SimulatedJob(size=2, most=3, last_call=0, join=200)
    lose(job, job.nodes[1])
    job.wait(150)
    replacement = job.join()
    assert order(job) == ["node0", "node2"]
    lose(job, replacement)
    job.wait(201)
    assert "gave up after waiting 200 s for 1 of 2 nodes" in job.nodes[0].verdict.describe()


def test_a_node_that_was_given_up_cannot_come_back_into_a_later_attempt():
    job = SimulatedJob(size=1, most=2, present=2)
    frozen = job.nodes[1]
    lose(job, frozen)
    frozen.running = True
    frozen.handle(Signalled(signal.SIGHUP))
    assert frozen.verdict.root_cause and len(frozen.placements) == 1 and order(job) == ["node0"]


def test_a_stranger_is_refused_and_harms_nothing():
    job = SimulatedJob(present=1)
    stranger = job.join(job_id="other")
    job.join()
    assert stranger.verdict.exit_code == 2 and order(job) == ["node0", "node2"]


@pytest.mark.parametrize("shape", [{"max_restarts": 3}, {"most": 3}], ids=["fixed", "elastic"])
def test_a_loss_ends_the_job_at_once_where_no_node_can_come(shape):
    job = SimulatedJob(size=2, agents=2, last_call=0, **shape)
    lose(job, job.nodes[1])
    cause = job.nodes[0].verdict.root_cause
    assert str(cause) == "node1: the node was silent for 60 s"
    assert "no other can join" in cause.in_full()
    assert not any("restart" in notice for notice in job.notices)


def test_a_node_that_was_started_and_is_late_can_still_replace_a_lost_one():
    job = SimulatedJob(size=2, most=3, agents=3, last_call=0)
    lose(job, job.nodes[1])
    job.join()
    assert order(job) == ["node0", "node2"]


def test_a_loss_before_the_start_ends_the_job_where_no_node_can_come():
    job = SimulatedJob(size=3, present=2, agents=3)
    lose(job, job.nodes[1])
    assert str(job.nodes[0].verdict.root_cause) == "node1: the node was silent for 60 s"


def test_the_wait_for_another_node_names_the_lost_one_and_keeps_it_as_the_cause():
    job = SimulatedJob(max_restarts=1, join=100)
    lose(job, job.nodes[1])
    job.wait(100)
    assert job.notices[-1].endswith(", after node1: the node was silent for 60 s")
    cause = job.nodes[0].verdict.root_cause
    assert (cause.cause, cause.host, cause.exit_code) == (Cause.NODE_LOST, "node1", 1)
    assert "gave up after waiting 100 s" in cause.in_full() and cause.advice


def test_a_signal_to_a_node_that_none_can_replace_stops_the_job():
    job = SimulatedJob(size=2, most=3, present=3, agents=3)
    job.nodes[2].handle(Signalled(signal.SIGTERM))
    assert order(job) == ["node0", "node1"]
    job.nodes[1].handle(Signalled(signal.SIGTERM))
    assert job.exit_codes == [143, 143, 143]


def test_a_node_that_came_back_is_not_blamed_for_one_that_never_came():
    job = SimulatedJob(size=3, present=2, join=200)
    lose(job, job.nodes[1])
    job.join()
    job.wait(200)
    assert job.nodes[0].verdict.root_cause.cause is Cause.JOIN_TIMEOUT
