"""Whether a node may join the head that it has found."""

import pytest
from msgspec.structs import replace

from safelaunch_agent.model.greeting import Greeting, Secret, conceal
from safelaunch_agent.model.version import PROTOCOL_VERSION

GREETING = Greeting(PROTOCOL_VERSION, conceal("job", "head"), "head", 1)
HEADS = {
    "open": {},
    "open, with munge's too": {"sealed_secret": "sealed"},
    "munge's": {"secured": True, "sealed_secret": "sealed"},
    "given": {"secured": True},
}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"job_id": conceal("other", "head")}, "in use by a job with another --rdzv-id than 'job'"),
        ({"version": 1}, "and the head 1; install the same on every node"),
        ({"secured": True}, "the head has a secret and this node has none"),
    ],
)
def test_each_mismatch_is_named(change, words):
    assert GREETING.objection("job", Secret.NONE, "node0:1") is None
    assert words in replace(GREETING, **change).objection("job", Secret.NONE, "node0:1")[0]


@pytest.mark.parametrize(
    ("own", "heads"),
    [
        (Secret.NONE, ["open", "open, with munge's too", "munge's"]),
        (Secret.MUNGES, ["open, with munge's too", "munge's"]),
        (Secret.GIVEN, ["given"]),
    ],
)
def test_the_heads_that_a_node_applies_to(own, heads):
    greetings = {name: replace(GREETING, **fields) for name, fields in HEADS.items()}
    assert [name for name, each in greetings.items() if not each.objection("job", own, "")] == heads
