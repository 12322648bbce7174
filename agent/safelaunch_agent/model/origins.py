"""Tells from the stack that started a collective whose it is: the script's own, DDP's or FSDP's."""

import enum
import re
from collections.abc import Sequence

from msgspec import Struct

from safelaunch_agent.model.places import Place, place_of
from safelaunch_agent.model.stacks import Frame, is_installed


class Purpose(enum.Enum):
    DDP_START = "DDP's comparison of the models"
    DDP_BUFFERS = "DDP's broadcast of buffers"
    DDP_BUCKETS = "DDP's broadcast of its buckets' order"
    DDP_REDUCTION = "DDP's reduction of gradients"
    FSDP_GATHER = "FSDP's gather of parameters"
    FSDP_REDUCTION = "FSDP's reduction of gradients"
    BATCH_NORM = "SyncBatchNorm's exchange of statistics"
    WHOLE_TENSOR = "the gather of a sharded tensor"
    CHECKPOINT = "a distributed checkpoint's exchange"


# Each is searched for in "file:function", and the innermost frame that matches decides.
_PURPOSES = {
    Purpose.DDP_START: r"/torch/nn/parallel/distributed\.py:__init__",
    Purpose.DDP_BUFFERS: r"/torch/nn/parallel/distributed\.py:_sync_\w*buffers",
    Purpose.DDP_BUCKETS: r"/torch/nn/parallel/distributed\.py:_pre_forward",
    Purpose.DDP_REDUCTION: r"/torch/distributed/algorithms/ddp_comm_hooks/",
    Purpose.FSDP_GATHER: r"/torch/distributed/.*fsdp/.*:.*(all_gather|unshard)",
    Purpose.FSDP_REDUCTION: r"/torch/distributed/.*fsdp/.*:.*(reduce|post_backward)",
    Purpose.BATCH_NORM: r"/torch/nn/modules/_functions\.py:",
    Purpose.WHOLE_TENSOR: r"/torch/distributed/(_?tensor/.*:full_tensor|_state_dict_utils\.py:)",
    Purpose.CHECKPOINT: r"/torch/distributed/checkpoint/state_dict_(saver|loader)\.py:",
}


class Origin(Struct, frozen=True, array_like=True, gc=False):
    """Of a collective, or of an error."""

    place: Place | None  # None on a GPU's backward thread, which has none of the user's frames
    purpose: Purpose | None = None


def origin_of(
    frames: Sequence[Frame], operation: str = "all_reduce", on_backward_thread: bool = False
) -> Origin:
    place = None if on_backward_thread else place_of(frames)
    # DDP's reducer is native code, which autograd calls with no Python frame in between.
    from_autograd = "/torch/autograd/" in frames[-1].file if frames else on_backward_thread
    if from_autograd:
        return Origin(place, Purpose.DDP_REDUCTION if re.match("all_?reduce", operation) else None)
    for frame in reversed(frames):
        if not is_installed(frame.file):
            break
        for purpose, pattern in _PURPOSES.items():
            if re.search(pattern, f"{frame.file}:{frame.function}"):
                return Origin(place, purpose)
    return Origin(place)
