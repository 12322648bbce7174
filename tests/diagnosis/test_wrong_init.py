"""Which arguments of an init are wrong, and which are only unusual."""

import pytest

from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.diagnosis.hangs.wrong_arguments import find_wrong_init
from safelaunch_agent.model.rank_messages import UnusualInit
from snapshots import nodes_of, rank

JOBS = "node0:29500"


def gave(number, size=4, address=JOBS, has_store=True):
    return rank(unusual_init=UnusualInit(number, size, address, JOBS, has_store, ()))


def seeks(number, address):
    return gave(number, address=address, has_store=False)


usual, not_there = rank(), rank(inits=0)
WRONG = {
    "too many": ([gave(n, 8) for n in range(4)], [0, 1, 2, 3], "world_size=8, but the job has 4"),
    "a node's size": ([gave(n, 2) for n in range(4)], [0, 1, 2, 3], "world_size=2"),
    "a node's size and ranks": ([gave(n % 2, 2) for n in range(4)], [0, 1, 2, 3], "world_size=2"),
    "local ranks": ([usual, usual, gave(0), gave(1)], [2, 3], "rank=0, but its RANK is 2"),
    "counted from one": ([gave(n + 1) for n in range(4)], [3], "rank=4, but its RANK is 3"),
    "a port for each": (
        [gave(0, address="a:1"), *(seeks(n, f"a:{n + 1}") for n in (1, 2, 3))],
        [1, 2, 3],
        "the address a:2, where it finds no store; rank 0 gave a:1",
    ),
    "localhost on two nodes": (
        [gave(n, address="localhost:1", has_store=n < 2) for n in range(4)],
        [2, 3],
        f"localhost:1, where it finds no store; the job's is {JOBS}",
    ),
}
FINE = {
    "another order": [gave(3 - n) for n in range(4)],
    "another order, and one is late": [gave(3), gave(2), gave(1), not_there],
    "a group for each rank": [gave(0, 1)] * 4,
    "a group for some": [gave(0, 2), gave(1, 2), not_there, not_there],
    "a group for each node": [gave(n % 2, 2, "localhost:1") for n in range(4)],
    "its own store, which all have reached": [gave(n, address="a:1") for n in range(4)],
    "its own store, whose host is late": [not_there, *(seeks(n, "a:1") for n in (1, 2, 3))],
}


def judge(ranks):
    return find_wrong_init(JobSnapshot(list(nodes_of(ranks, 0)), 0))


@pytest.mark.parametrize(("ranks", "blamed", "words"), WRONG.values(), ids=WRONG)
def test_both_values_are_named(ranks, blamed, words):
    found = judge(ranks)
    assert list(found.suspects or [found.rank]) == blamed and words in found.what


@pytest.mark.parametrize("ranks", FINE.values(), ids=FINE)
def test_what_is_only_unusual(ranks):
    assert judge(ranks) is None
