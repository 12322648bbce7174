"""The head agrees on `stop_requested()` without the nodes that have no rank left to ask.

Schedules come upon these cases about once in 50,000, so they are driven by hand.
"""

import signal

from safelaunch_agent.model import events
from safelaunch_agent.model.instructions import OrderRank
from safelaunch_agent.model.rank_messages import AsksForStop, CallsMade, Order
from simulated_job import SimulatedJob


def assert_stops_at_its_next_call(node):
    assert node.was_told(OrderRank)[-1] == OrderRank(0, Order.HOLD_CALLS)
    node.say(CallsMade(7))
    assert node.was_told(OrderRank)[-1] == OrderRank(0, Order.STOP_AT_CALL, 8)


def test_a_node_whose_ranks_have_ended_does_not_hold_it_up():
    job = SimulatedJob()
    head, other = job.nodes
    head.stubborn = {0}
    head.say(AsksForStop())
    other.connected = False  # so that it is clear before it hears of any wish to stop
    other.handle(events.Signalled(signal.SIGTERM))
    other.connected = True
    job.wait(1)
    assert not other.alive
    assert_stops_at_its_next_call(head)


def test_a_node_that_never_started_its_ranks_does_not_hold_it_up():
    job = SimulatedJob(size=3, present=2)
    head, other = job.nodes
    other.connected = False  # so that it misses the start
    job.join()
    head.stubborn = {0}
    head.say(AsksForStop())
    head.handle(events.Signalled(signal.SIGTERM))
    other.connected = True
    job.wait(1)
    assert not other.placements
    assert_stops_at_its_next_call(head)
