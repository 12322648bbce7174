"""Under --recover, a stop signal is for the whole job if most nodes get it at about one time."""

import signal

import pytest

from safelaunch_agent.head.job_signals import JobSignals
from simulated_job import SimulatedJob


@pytest.mark.parametrize(("apart", "is_for_all"), [(10, True), (40, False)])
def test_a_node_that_still_saves_is_not_counted_again(apart, is_for_all):
    roster, signals = SimulatedJob(3).machine.state.roster, JobSignals([signal.SIGTERM])
    statuses = [("node1", 0), ("node2", apart), ("node1", apart + 1)]
    assert any(signals.count_stop(node, roster, now) for node, now in statuses) == is_for_all
