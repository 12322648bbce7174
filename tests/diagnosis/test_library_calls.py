"""From tables of evidence to the words for a mismatch with a collective of DDP's or FSDP's."""

import math

import pytest

from safelaunch_agent.diagnosis.hangs.watch import HangWatch
from safelaunch_agent.model.ddp_state import Backward, DdpState
from safelaunch_agent.model.origins import Origin, Purpose
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.model.places import Place
from safelaunch_agent.model.stacks import Frame, ThreadStack
from safelaunch_agent.model.timeouts import Timeouts
from snapshots import NCCL, call, nodes_of, rank

SYNC = Frame("train.py", 40, "main", "loss.item()")
PARTIAL = DdpState(backward=Backward.PARTIAL, left_out=("image.weight",))
OWN, REDUCTION = (None, "all_reduce", 4), (Purpose.DDP_REDUCTION, "all_reduce", 400)
BUFFERS, GATHER = (Purpose.DDP_BUFFERS, "broadcast", 8), (Purpose.FSDP_GATHER, "all_gather", 8)


def verdict(size, odd, usual, ddp=None):
    """Rank 1 is the odd one. All have gone on to wait for their GPUs."""

    def waiting(purpose, operation, payload):
        origin = Origin(Place(Frame("train.py", 30, "main")), purpose)
        return rank(call(range(size), 5, operation, payload, origin=origin, **NCCL))

    def threads(number):
        return (ThreadStack("MainThread", (SYNC,), ddp=ddp if number == 1 else None),)

    ranks = [waiting(*(odd if number == 1 else usual)) for number in range(size)]
    watch = HangWatch(Pace(Timeouts(hang_warning=math.inf)))
    for now in (40, 41):
        found = watch.review(list(nodes_of(ranks, now, watch.stack_request, 1, threads)), now)
    return found


@pytest.mark.parametrize(
    ("odd", "usual", "ddp", "what", "advice"),
    [
        (OWN, REDUCTION, PARTIAL, "left out image.weight", "pass find_unused_parameters"),
        (OWN, REDUCTION, DdpState(backward=Backward.COMPLETE), "too few", "call backward()"),
        (OWN, REDUCTION, None, "never started DDP's reduction", "if a batch may leave"),
        (BUFFERS, REDUCTION, None, "never started DDP's reduction", "if a batch may leave"),
        (REDUCTION, OWN, None, "more backward passes", "give every rank the same number"),
        (BUFFERS, OWN, None, "alone in DDP's broadcast of buffers", "to run the model on"),
        (OWN, BUFFERS, None, "too few forward passes", "give every rank the same number"),
        (GATHER, OWN, None, "alone in FSDP's gather", "under FSDP"),
        (OWN, GATHER, None, "never started FSDP's gather", "under FSDP"),
    ],
)
def test_the_odd_rank_and_the_cure(odd, usual, ddp, what, advice):
    cause = verdict(3, odd, usual, ddp)
    assert cause.rank == 1 and what in cause.what and cause.advice.startswith(advice)
    assert cause.what.endswith("at train.py:30 in main") and "same size" not in cause.advice


def test_of_two_ranks_only_a_partial_backward_pass_singles_one_out():
    assert verdict(2, OWN, REDUCTION, PARTIAL).rank == 1
    cause = verdict(2, OWN, REDUCTION)
    assert cause.rank is None and "find_unused_parameters" in cause.advice
    assert "rank 0 in DDP's reduction of gradients (all_reduce #5" in cause.in_full()
