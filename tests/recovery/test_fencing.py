"""A node that the head may have given up kills its ranks, and never lets them pass for finished."""

import signal

from safelaunch_agent.model.events import WorkSeen
from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.instructions import SendStatus, SignalRank
from safelaunch_agent.model.messages import Directive, NodeInfo, Placement
from safelaunch_agent.model.phases import Phase
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.protocol.node import Node


def test_the_kill_comes_with_its_cause_also_between_two_ticks():
    info = NodeInfo("id", "job", "node1", 1, 1, ranks=1)
    node = Node(info, "head", Timeouts(heartbeat=10), (), now=0)
    placement = Placement(0, 0, 0, "run", "node1", 1)
    node.handle([Directive(Phase.RUNNING, attempt=0, placement=placement, leased=True)], 0)

    orders = node.handle([WorkSeen(0, working=True, in_kernel=False, sending=False)], 14)

    assert SignalRank(0, signal.SIGKILL, False) in orders
    (status,) = [each.status for each in orders if isinstance(each, SendStatus)]
    assert [each.cause for each in status.incidents] == [Cause.NODE_LOST]
