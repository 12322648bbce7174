"""Which of NCCL's records are pending, and what counts as work beside them."""

import pytest

from safelaunch_agent.diagnosis.ranks.work import Usage, did_work
from safelaunch_agent.rank.evidence.group_waits import pending_on_device
from safelaunch_agent.rank.torch_private import Record


def record(operation, sequence, message=0, done=False, created=1):
    is_message = operation.startswith(("send", "recv"))
    return Record("0", sequence, message, operation, is_message, done, False, created, (), 600)


def batch(done):
    """As torch leaves it: the parts never retire, and the last has a collective's number."""
    return [record("send 0->1", 1, 1), record("recv 0<-1", 1, 1), record("coalesced", 1, 1, done)]


@pytest.mark.parametrize(
    ("records", "pending"),
    [
        (batch(done=True), []),
        (batch(done=False), ["send 0->1", "recv 0<-1"]),
        ([*batch(done=True), record("all_reduce", 2, 1)], ["all_reduce"]),
        ([record("_broadcast_oop", 1), record("ALLGATHER_coalesced", 1, done=True)], []),
        ([record("recv 0<-1", 0, 1), record("all_reduce", 1, 1, done=True)], ["recv 0<-1"]),
        ([record("all_reduce", 1, created=0)], []),
    ],
    ids=["ended batch", "open batch", "after a batch", "uneven", "open receive", "captured"],
)
def test_what_is_pending(records, pending):
    assert [each.operation for each in pending_on_device(records, since_ns=1)] == pending


@pytest.mark.parametrize(("moved", "is_work"), [((140, 140, 140), False), ((140, 4000), True)])
def test_keep_alives_are_not_work(moved, is_work):
    assert did_work(Usage(0), Usage(1, tcp_bytes=frozenset(enumerate(moved)))) == is_work
