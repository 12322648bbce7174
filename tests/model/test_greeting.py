"""Whether a node may join the head that it has found."""

import msgspec
import pytest
from msgspec.structs import replace

from safelaunch_agent.model.messages import Greeting
from safelaunch_agent.model.version import PROTOCOL_VERSION

GREETING = Greeting(PROTOCOL_VERSION, "job", "head", "node0", 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"job_id": "other"}, "node0:1 is already in use by the job with --rdzv-id 'other'"),
        ({"version": 1}, "and the head 1; install the same on every node"),
        ({"secured": True}, "the head has a secret and this node has none"),
    ],
)
def test_each_mismatch_is_named(change, words):
    assert GREETING.objection("job", False, "node0:1") is None
    assert words in replace(GREETING, **change).objection("job", False, "node0:1")[0]


def test_the_released_greeting_can_still_be_read():
    """Or a node of a newer install would take a released head for a stranger."""
    released = b'{"version":1,"job_id":"job","head_id":"h","host":"node0","control_port":1}'
    greeting = msgspec.json.decode(released, type=Greeting)
    assert "the head 1" in greeting.objection("job", False, "node0:1")[0]
