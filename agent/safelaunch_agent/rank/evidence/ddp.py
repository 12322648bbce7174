"""Reads the state of the DistributedDataParallel that a stack has among its variables.

A hook on its constructor would find every one, but would run in every healthy job too.
"""

import contextlib
import sys
from typing import Any

from safelaunch_agent.model.ddp_state import Backward, DdpState, outline_of
from safelaunch_agent.model.waits import to_spans
from safelaunch_agent.model.wording import printable
from safelaunch_agent.rank import torch_private
from safelaunch_agent.rank.evidence import live_frames
from safelaunch_agent.rank.evidence.positions import Position
from safelaunch_agent.rank.hooks import C10D

MODULE = "torch.nn.parallel.distributed"
MOST_NAMES = 20


def of_wrapping(position: Position) -> DdpState | None:
    with contextlib.suppress(Exception):  # the constructor may not have come far
        for frame in position.frames:
            if frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__") == MODULE:
                ddp = live_frames.variables_of(frame)["self"]
                members = sys.modules[C10D].get_process_group_ranks(ddp.process_group)
                return DdpState((_outline(ddp),), wrapping=to_spans(members))
    return None


def of_training(position: Position, is_held: bool) -> DdpState | None:
    """The reducer is locked during a backward pass, which a rank that is not held may begin, and
    in DDP's own calls to it, as when it rebuilds its buckets."""
    top = position.frames[0]
    in_ddp = top.f_globals.get("__name__") == MODULE
    in_reducer = in_ddp and "broadcast" not in top.f_code.co_name  # that of the buffers is not
    in_backward = any(f.f_globals.get("__name__") == "torch.autograd" for f in position.frames)
    with contextlib.suppress(Exception):
        if not (models := _find_models(position)):
            return None
        outlines = tuple(map(_outline, models))
        if in_backward or in_reducer or not is_held:
            return DdpState(outlines)
        for ddp in models:
            if (indices := torch_private.left_out_of_backward(ddp)) is not None:
                names = [name for name, _ in _parameters(ddp)]
                left_out = tuple(names[each] for each in indices[:MOST_NAMES])
                return DdpState(outlines, backward=Backward.PARTIAL, left_out=left_out)
        return DdpState(outlines, backward=Backward.COMPLETE)
    return None


def _outline(ddp: Any) -> bytes:
    return outline_of(tuple((name, tuple(each.shape)) for name, each in _parameters(ddp)))


def _find_models(position: Position) -> list[Any]:
    """By `type()`, so that no code of the script's runs."""
    kind = sys.modules[MODULE].DistributedDataParallel
    scopes = [
        vars(sys.modules["__main__"]),
        *(live_frames.variables_of(each) for each in position.frames),
    ]
    values = (each for scope in scopes for each in list(scope.values()))
    return list({id(each): each for each in values if issubclass(type(each), kind)}.values())


def _parameters(ddp: Any) -> list[tuple[str, Any]]:
    """Those that it reduces, in its order."""
    named, ignored = ddp.module.named_parameters(), ddp.parameters_to_ignore
    return [(printable(n), each) for n, each in named if each.requires_grad and n not in ignored]
