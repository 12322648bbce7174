"""What a spare under --recover tells the head."""

import pytest

from safelaunch_agent.model.events import Fault
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.instructions import SendStatus
from safelaunch_agent.model.messages import Directive, NodeInfo
from safelaunch_agent.model.phases import Phase
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.node.node import Node

BROKEN = Incident(Cause.NODE_BROKEN, "spare", "a GPU is lost")


@pytest.mark.parametrize(
    ("phase", "attempt", "told"),
    [(Phase.RUNNING, 0, BROKEN), (Phase.STOPPING, 0, BROKEN), (Phase.GATHERING, -1, None)],
)
def test_a_failed_check_is_told_whenever_it_ends(phase, attempt, told):
    node = Node(NodeInfo("id", "job", "spare", 1, 1, 1), "head", Timeouts(), (), 0, recovers=True)
    orders = node.handle([Directive(phase, attempt=attempt), Fault(BROKEN)], 0)
    assert [each.status.unfit for each in orders if isinstance(each, SendStatus)] == [told]
