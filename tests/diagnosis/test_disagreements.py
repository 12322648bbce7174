"""Who is named when errors are about a difference between ranks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safelaunch_agent.model.ddp_state import DdpState, outline_of
from safelaunch_agent.model.error_kinds import ranks_named, ranks_relayed
from safelaunch_agent.model.instructions import SignalRank, TakeStacks
from safelaunch_agent.model.rank_messages import Returned, ScriptError
from safelaunch_agent.model.stacks import Frame
from simulated_job import SimulatedJob

FRAMES = (Frame("train.py", 3, "main"),)


def raises(node, text, ddp=None):
    named = ranks_named(text)
    error = ScriptError(text, frames=FRAMES, exception="Error", ranks_named=named, ddp=ddp)
    node.say(Returned(1, error))
    node.exit(1)


def verdict_of(size, errors, states=None):
    """`errors` has each rank's message, in the order in which they are raised."""
    job = SimulatedJob(size)
    for rank, text in errors.items():
        assert not job.nodes[rank].was_told(SignalRank)
        raises(job.nodes[rank], text, states and states[rank])
        job.wait(0.3)
    job.wait(20)
    return job.nodes[0].verdict.root_cause


@st.composite
def jobs(draw):
    size = draw(st.integers(3, 7))
    odd = draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=(size - 1) // 2))
    return size, odd, draw(st.permutations(range(size)))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(jobs())
def test_the_minority_is_named_whoever_raises_first(job):
    size, odd, order = job

    def message(rank):
        other = next(each for each in range(size) if (each in odd) != (rank in odd))
        return f"Error: Rank {rank} has {4 + (rank in odd)}, but rank {other} {4 + (other in odd)}"

    cause = verdict_of(size, {rank: message(rank) for rank in order})
    assert set(cause.suspects or [cause.rank]) == odd
    assert f"Rank {min(odd)} has 5, but rank" in cause.what


def test_the_first_rank_is_named_if_all_others_differ_from_it_though_it_raises_nothing():
    text = "Error: the size in this process does not match that in process 0"
    assert verdict_of(3, {2: text, 1: text}).rank == 0
    assert verdict_of(3, {2: text}).rank == 2


def test_two_ranks_have_no_majority():
    cause = verdict_of(2, {1: "Error: rank 1 has 5, rank 0 4", 0: "Error: rank 0 has 4, rank 1 5"})
    assert (cause.rank, cause.suspects) == (None, (0, 1))
    assert "rank 1 has 5" in cause.in_full() and "rank 0 has 4" in cause.in_full()


def test_the_rank_of_a_tensor_is_no_rank_of_the_job():
    cause = verdict_of(4, dict.fromkeys((2, 3, 0, 1), "Error: expected rank 2, and got rank 3"))
    assert (cause.rank, cause.what) == (2, "Error: expected rank 2, and got rank 3")


def test_the_other_ranks_get_five_seconds_to_raise():
    job = SimulatedJob(2)
    raises(job.nodes[0], "Error: rank 0 has 4, but rank 1 has 5")
    job.wait(4.5)
    assert job.nodes[0].verdict is None and not job.nodes[1].was_told(SignalRank)
    job.wait(1.5)
    assert job.nodes[1].was_told(SignalRank)


def test_any_other_error_stops_the_job_at_once():
    job = SimulatedJob(2)
    raises(job.nodes[0], "Error: a bad sample on rank 0")
    assert job.nodes[1].was_told(TakeStacks) or job.nodes[1].was_told(SignalRank)


def model(width, members):
    return DdpState((outline_of((("a", (8,)), ("b", (width, 8)))),), wrapping=(members,))


@pytest.mark.parametrize(("widths", "rank"), [([4, 8, 8], 0), ([8, 8, 4], 2), ([4, 8], None)])
def test_both_shapes_are_told(widths, rank):
    size = len(widths)
    states = [model(each, (0, size, 1)) for each in widths]
    errors = dict.fromkeys(reversed(range(size)), "Error: this process is unlike process 0")
    cause = verdict_of(size, errors | {0: "Error: rank 0 is unlike rank 1"}, states)
    assert cause.rank == rank and "build the same model" in cause.advice
    assert all(f"with b of shape [{each}, 8]" in cause.in_full() for each in (4, 8))


def test_the_stages_of_a_pipeline_are_not_compared():
    states = [model(4, (0, 2, 1))] * 2 + [model(8, (2, 4, 1))] * 2
    cause = verdict_of(4, dict.fromkeys(range(4), "Error: rank 0 or rank 1 is full"), states)
    assert "model" not in cause.in_full()


def test_an_error_that_all_ranks_pass_on_is_that_of_the_rank_that_it_names():
    job, text = SimulatedJob(3), "CheckpointException: CheckpointException ranks:dict_keys([2])"
    for node in job.nodes:
        assert not node.was_told(SignalRank)
        node.say(Returned(1, ScriptError(text, exception="Error", relayed=ranks_relayed(text))))
        node.exit(1)
        job.wait(1)
    cause = job.nodes[0].verdict.root_cause
    assert (cause.rank, cause.host, cause.affected) == (
        2,
        "node2",
        "ranks 0-1 raised the same error",
    )
