import pytest

from safelaunch_agent.diagnosis.failures.root_cause import root_cause
from safelaunch_agent.diagnosis.ranks.work import Usage, did_work
from safelaunch_agent.model.error_kinds import kind_of_error
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.wording import numbered


@pytest.mark.parametrize(
    ("incidents", "blamed", "code"),
    [
        ([(Cause.LOST_PEER, 1), (Cause.RANK_FAILED, 7), (Cause.RANK_FAILED, 8)], 1, 7),
        ([(Cause.LOST_PEER, 3), (Cause.LEFT_EARLY, 1)], 1, 3),
        ([(Cause.LEFT_EARLY, 1), (Cause.RANK_FAILED, 5)], 1, 5),
        ([(Cause.LOST_PEER, 1), (Cause.NODE_LOST, 1)], 1, 1),
        ([(Cause.RANK_FAILED, 143), (Cause.SIGNAL, 143)], 1, 143),
        ([(Cause.RANK_FAILED, 3), (Cause.SIGNAL, 143)], 0, 3),
    ],
)
def test_root_cause(incidents, blamed, code):
    listed = [
        Incident(cause, "host", "", each, rank) for rank, (cause, each) in enumerate(incidents)
    ]
    found = root_cause(listed)
    assert (found.rank, found.exit_code) == (blamed, code)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (
            "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [::1]:9",
            "lost peer",
        ),
        (
            "torch.distributed.DistBackendError: NCCL error\nncclRemoteError: A call failed",
            "lost peer",
        ),
        ("RuntimeError: [gloo/transport/tcp/x.cc:78] Timed out waiting 4ms for recv", "timed out"),
        ("torch.distributed.DistStoreError: wait timeout after 3000ms, keys: /x", "timed out"),
        ("TimeoutError: Timed out waiting for the loader", "rank failed"),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", "rank failed"),
    ],
)
def test_only_torchs_connection_errors_are_consequences(text, kind):
    assert kind_of_error(text).value == kind


@pytest.mark.parametrize(
    ("change", "working"),
    [
        ({"cpu_seconds": 0.005, "bytes_read": 4000, "bytes_written": 40}, False),
        ({"cpu_seconds": 0.1}, True),
        ({"bytes_written": 1000}, True),
        ({"bytes_read": 10**6}, True),
        ({"tcp_bytes": frozenset({(1, 10**6 + 50)})}, False),
        ({"tcp_bytes": frozenset({(2, 1000)})}, True),
        ({"waits_for_disk": True}, True),
        ({"runnable": frozenset({(7, 20)})}, True),
        ({"runnable": frozenset({(7, 21)})}, False),  # it has slept since
    ],
)
def test_work(change, working):
    before = Usage(0, tcp_bytes=frozenset({(1, 10**6)}), runnable=frozenset({(7, 20)}))
    assert did_work(before, Usage(1, **change)) == working


def test_numbers_are_folded():
    assert numbered("rank", [3]) == "rank 3"
    assert numbered("rank", [*range(4, 512), 2, 1, 0]) == "ranks 0-2,4-511"
