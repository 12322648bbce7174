"""From stacks to places, and to whose a collective is."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safelaunch_agent.model.origins import Purpose, origin_of
from safelaunch_agent.model.places import path_of, place_of
from safelaunch_agent.model.stacks import DEEPEST_STACK, Frame, shortened


def stack(*calls):
    """Each is "file:line:function". A file in a folder is an installed one."""
    parts = (each.split(":") for each in calls)
    installed = "/venv/lib/python3.11/site-packages/"
    return tuple(Frame(installed * ("/" in f) + f, int(line), name) for f, line, name in parts)


MAIN = "train.py:21:main"
TRAIN = MAIN, "hf/trainer.py:10:train"
SAVING = stack(*TRAIN, "hf/trainer.py:50:_save_checkpoint", "torch/serialization.py:9:save")
LOADING = stack(*TRAIN, "hf/trainer.py:30:get_batch", "torch/utils/data/dataloader.py:7:__next__")
LOGGING = stack(*TRAIN, "hf/trainer.py:70:log", "hf/integrations.py:5:on_log", "wandb/run.py:3:log")
IN_QUEUE = Frame("/usr/lib/python3.11/queue.py", 171, "get")


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        (SAVING, "train.py:21 in main, saving (hf/trainer.py:50 in _save_checkpoint)"),
        (LOADING, "in main, loading a batch (torch/utils/data/dataloader.py:7 in __next__)"),
        (LOGGING, "train.py:21 in main, within hf/integrations.py:5 in on_log"),
        (stack(MAIN, "torch/serialization.py:9:save"), "train.py:21 in main"),
        ((*stack(MAIN), IN_QUEUE), "train.py:21 in main"),
        (stack(*TRAIN, "data.py:4:read"), "data.py:4 in read"),
    ],
)
def test_a_library_is_looked_into_unless_the_users_line_says_enough(frames, words):
    assert str(place_of(frames)).endswith(words)


def test_one_line_that_is_called_from_two_others():
    one, other = (stack(f"train.py:{line}:main", "util.py:3:sync") for line in (8, 9))
    assert str(place_of(one, [other])) == "util.py:3 in sync, within train.py:8 in main"


CALLS = [f"{file}:{line}:f" for file in ("hf/a.py", "torch/b.py", "own.py") for line in (1, 2)]
stacks = st.lists(st.sampled_from(CALLS), max_size=5, unique=True).map(lambda s: stack(MAIN, *s))


@settings(derandomize=True, max_examples=500)
@given(stacks, stacks)
def test_two_ranks_read_alike_exactly_if_they_stand_alike(one, other):
    paths = [path_of(one), path_of(other)]
    is_one_line = place_of(one).line == place_of(other).line
    words = {str(place_of((*each, IN_QUEUE), paths * is_one_line)) for each in (one, other)}
    assert len(words) == len({one, other})


def test_a_deep_stack_keeps_the_scripts_line_and_its_innermost():
    deep = stack(*TRAIN, *(f"torch/nn.py:{line}:forward" for line in range(200)))
    kept = shortened(deep)
    assert (len(kept), kept[0], kept[-1]) == (DEEPEST_STACK, deep[0], deep[-1])
    assert shortened(SAVING) == SAVING


DDP, C10D = "torch/nn/parallel/distributed.py", "torch/distributed/distributed_c10d.py:1:all_reduce"
BACKWARD = "torch/autograd/graph.py:1:_engine_run_backward"
FSDP = "torch/distributed/fsdp/_fully_shard/_fsdp_collectives.py"


@pytest.mark.parametrize(
    ("calls", "purpose"),
    [
        ([C10D], None),
        ([BACKWARD], Purpose.DDP_REDUCTION),
        ([BACKWARD, "hooks.py:3:on_grad", C10D], None),
        ([f"{DDP}:1:_pre_forward", f"{DDP}:2:_sync_buffers"], Purpose.DDP_BUFFERS),
        ([f"{DDP}:1:forward", "model.py:3:forward", C10D], None),
        ([BACKWARD, f"{FSDP}:1:foreach_reduce", C10D], Purpose.FSDP_REDUCTION),
        ([BACKWARD, f"{FSDP}:1:foreach_all_gather", C10D], Purpose.FSDP_GATHER),
    ],
)
def test_whose_a_collective_is(calls, purpose):
    assert origin_of(stack(MAIN, *calls)).purpose is purpose


def test_on_a_gpu_ddps_reduction_has_no_frames():
    assert origin_of([], "all_reduce", on_backward_thread=True).purpose is Purpose.DDP_REDUCTION
    assert origin_of([], "all_to_all", on_backward_thread=True).purpose is None
    assert origin_of([], "all_reduce").purpose is None
