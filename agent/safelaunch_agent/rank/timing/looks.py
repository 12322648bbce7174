"""One look at the main thread: what does it spend this moment on?"""

import os
from types import FrameType
from typing import NamedTuple

from safelaunch_agent.model.stacks import Frame, shortened
from safelaunch_agent.model.time_use import Site, Use, locate
from safelaunch_agent.rank import background, torch_private
from safelaunch_agent.rank.descriptors import OwnDescriptor
from safelaunch_agent.rank.evidence import live_frames
from safelaunch_agent.rank.evidence.positions import Position

# In these a thread either computes or waits for gloo, as in DDP's backward pass.
MAY_WAIT = ("torch.autograd", "torch.distributed", "torch.nn.parallel", "torch._ops")
WRITES_FILES = "torch.distributed.checkpoint"


class Look(NamedTuple):
    site: Site
    in_pipeline: bool
    frames: tuple[Frame, ...]  # if they were asked for


class MainThread:
    def __init__(self) -> None:
        self._stat: OwnDescriptor | None = None

    def look(self, with_frames: bool) -> Look | None:
        try:
            stack = live_frames.stack_of(background.main_ident)
            use, line, within, in_pipeline = locate(
                [(each.f_code.co_filename, each.f_code.co_name) for each in stack]
            )
            frames = shortened(live_frames.frames_of(stack)) if with_frames else ()
            places = [
                None if each is None else live_frames.frame_of(stack[each])
                for each in (line, within)
            ]
            return Look(Site(self._wait_at(stack[-1]) or use, *places), in_pipeline, frames)
        except Exception:  # an audit hook has refused, or the thread has ended
            return None

    def _wait_at(self, frame: FrameType) -> Use | None:
        position, module = Position([frame], frame.f_lasti), str(frame.f_globals.get("__name__"))
        if position.communicates or position.calls_wait:
            return Use.PEERS
        if torch_private.cuda_is_in_use():
            return Use.GPU if position.waits_for_gpu or position.may_copy_to_gpu else None
        may_wait = module.startswith(MAY_WAIT) and not module.startswith(WRITES_FILES)
        return Use.PEERS if may_wait and self._sleeps() else None

    def _sleeps(self) -> bool:
        """The read releases the GIL first, so a thread that only waited for us is awake again."""
        if not (self._stat and self._stat.is_intact):
            pid = os.getpid()
            self._stat = OwnDescriptor(os.open(f"/proc/self/task/{pid}/stat", os.O_RDONLY))
        return os.pread(self._stat.number, 64, 0).rpartition(b") ")[2][:1] == b"S"
