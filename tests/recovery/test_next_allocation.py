"""Which nodes a requeued job asks for."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safelaunch_agent.model.slurm_states import NodesWanted
from safelaunch_agent.recovery.requeue import choose_nodes


def partition_of(nodes):
    return lambda wanted: len(set(nodes) - set(wanted.excluded)) >= wanted.count


@pytest.mark.parametrize(
    ("wanted", "partition", "expected"),
    [
        (NodesWanted(3, excluded=("z",)), "abcdz", NodesWanted(3, (), ("z", "b"))),
        (NodesWanted(3, excluded=("z",)), "abcz", NodesWanted(2, (), ("z", "b"))),
        (NodesWanted(3), "", NodesWanted(2, (), ("b",))),
        (NodesWanted(3, tuple("abc")), "abcd", NodesWanted(2, ("a", "c"), ("b",))),
        (NodesWanted(3, tuple("abcd")), "abcd", NodesWanted(3, ("a", "c", "d"), ("b",))),
    ],
    ids=["another node", "no other", "all drained", "named nodes", "a choice of named nodes"],
)
def test_the_second_of_three_is_bad(wanted, partition, expected):
    assert choose_nodes(wanted, "abc", "b", 2, partition_of(partition)) == expected


@settings(derandomize=True)
@given(st.data())
def test_it_asks_for_the_most_that_can_come_and_in_few_questions(data):
    size = data.draw(st.integers(1, 200))
    least, bad, others = (data.draw(st.integers(low, size)) for low in (1, 1, 0))
    nodes, questions = list(map(str, range(size + others))), []

    def can_serve(wanted):
        questions.append(wanted)
        return partition_of(nodes)(wanted)

    chosen = choose_nodes(NodesWanted(size), nodes[:size], nodes[:bad], least, can_serve)
    most = min(size, size + others - bad)
    assert (chosen and chosen.count) == (most if most >= least else None)
    assert len(questions) <= 1 + size.bit_length()
