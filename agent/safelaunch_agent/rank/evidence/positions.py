"""Reads from a thread's Python stack whether it waits for other ranks."""

import dis
import functools
import os
import threading
import traceback
from types import CodeType, FrameType, TracebackType

from msgspec import Struct

from safelaunch_agent.model.patterns import lazy
from safelaunch_agent.model.stacks import is_installed
from safelaunch_agent.rank import background
from safelaunch_agent.rank.evidence import live_frames
from safelaunch_agent.rank.hooks import C10D

TORCH_THAT_WAITS = ("torch.autograd", "torch.distributed", "torch.nn.parallel")
# The rest of `torch.distributed` also waits for stores, files and RPCs.
TORCH_THAT_WAITS_FOR_PEERS = (
    "torch.autograd",
    "torch.nn.parallel",
    "torch.distributed._functional_collectives",
    C10D,
)
RECORDED_CALLS = lazy(r"reduce|broadcast|gather|scatter|all_to_all|^barrier|coalescing|isend|irecv")
GPU_WAITS = ("item", "cpu", "tolist", "synchronize", "_cuda_synchronize")
COPIES = {"to", "cuda"}
TORCH_THAT_WAITS_FOR_GPU = ("torch.cuda.streams", "torch._tensor_str", "torch.amp.grad_scaler")
ONLY_ASKS = ("get_", "is_", "_get_")

# A thread that has only these on its stack runs none of the script's collectives by itself.
HOUSEKEEPING = (
    "threading",
    "queue",
    "selectors",
    "socket",
    "logging",
    "loguru",
    "concurrent.futures",
    "multiprocessing.queues",
    "multiprocessing.connection",
    "multiprocessing.synchronize",
    "torch.utils.data",
    "tqdm",
    "wandb",
    "tensorboard",
)


class Position(Struct, frozen=True):
    frames: list[FrameType]  # the innermost first
    offset: int  # of the innermost frame's instruction

    @classmethod
    def of_frame(cls, frame: FrameType) -> "Position":
        return cls(live_frames.outwards_from(frame), frame.f_lasti)

    @classmethod
    def of_traceback(cls, trace: TracebackType) -> "Position":
        frames = [frame for frame, _ in traceback.walk_tb(trace)]
        while trace.tb_next:
            trace = trace.tb_next
        return cls(frames[::-1], trace.tb_lasti)

    @property
    def spot(self) -> tuple[int, int]:
        return id(self.frames[0].f_code), self.offset

    @property
    def init_frame(self) -> FrameType | None:
        inits = (each for each in self.frames if each.f_code.co_name == "init_process_group")
        return next((each for each in inits if _module(each) == C10D), None)

    @property
    def c10d_call(self) -> str | None:
        """The function of `torch.distributed` that the thread has called and stands in."""
        if _module(self.frames[0]) != C10D:
            return None
        return [each for each in self.frames if _module(each) == C10D][-1].f_code.co_name

    @property
    def communicates(self) -> bool:
        return bool(self.c10d_call and not self.c10d_call.startswith(ONLY_ASKS))

    @property
    def peer(self) -> int | None:
        frame = self.frames[0]
        argument = {"recv": "src", "send": "dst"}.get(frame.f_code.co_name.removeprefix("i"))
        peer = (
            live_frames.variables_of(frame).get(argument)
            if argument and _module(frame) == C10D
            else None
        )
        return peer if isinstance(peer, int) else None

    @property
    def in_torch(self) -> bool:
        return _module(self.frames[0]).startswith(TORCH_THAT_WAITS)

    @property
    def has_own_record(self) -> bool:
        """Whether the recorder shows its wait. It knows nothing of gloo's `recv`, or of a store."""
        frame = self.frames[0]
        if _module(frame) == C10D:
            return bool(RECORDED_CALLS.search(frame.f_code.co_name))
        return self.in_torch

    @property
    def waits_for_peers(self) -> bool:
        return _module(self.frames[0]).startswith(TORCH_THAT_WAITS_FOR_PEERS) or self.calls_wait

    @property
    def place(self) -> str:
        own = [each for each in self.frames if not _keeps_house(each)] or self.frames
        frame = next((each for each in own if not is_installed(each.f_code.co_filename)), own[0])
        return f"{frame.f_code.co_filename}:{frame.f_lineno}"

    @property
    def guarded_lines(self) -> tuple[tuple[bytes, int], ...]:
        """Of its frames that have a `try` or a `with`. torch's own pass errors on."""
        return tuple(
            (os.fsencode(each.f_code.co_filename), each.f_lineno or 0)
            for each in self.frames
            if getattr(each.f_code, "co_exceptiontable", True)  # from Python 3.11
            and not _module(each).startswith(("torch.", "safelaunch_agent.", "runpy", "importlib"))
        )

    @property
    def is_scripts_thread(self) -> bool:
        """As against one of autograd's, which runs only what the main thread has asked for."""
        return _module(self.frames[-1]) == "threading" and not self.is_housekeeping

    @property
    def calls_wait(self) -> bool:
        """Whether it is in a native method called `wait`, as `irecv(...).wait()` is."""
        return "wait" in _methods_called(self.frames[0].f_code, self.offset)[0]

    @property
    def waits_for_good(self) -> bool:
        """A `wait` with arguments may have a timeout of its own, or be a store's."""
        return self.in_torch or self._bare_call == "wait"

    @property
    def waits_for_gpu(self) -> bool:
        return (
            self._bare_call in GPU_WAITS
            or self.waits_for_whole_gpu
            or _module(self.frames[0]) in TORCH_THAT_WAITS_FOR_GPU
        )

    @property
    def may_copy_to_gpu(self) -> bool:
        """That waits for the GPU's queue, unless it is `non_blocking` and over at once."""
        return not COPIES.isdisjoint(_methods_called(self.frames[0].f_code, self.offset)[0])

    @property
    def waits_for_whole_gpu(self) -> bool:
        frame = self.frames[0]
        whole = _module(frame) in ("torch.cuda", "torch.accelerator")
        return whole and frame.f_code.co_name == "synchronize"

    @property
    def _bare_call(self) -> str | None:
        return _methods_called(self.frames[0].f_code, self.offset)[1]

    @property
    def in_debugger(self) -> bool:
        return any(
            (_module(each), each.f_code.co_name) == ("pdb", "interaction")
            or each.f_code.co_name == "do_wait_suspend"  # debugpy's and PyCharm's
            for each in self.frames
        )

    @property
    def is_housekeeping(self) -> bool:
        return all(map(_keeps_house, self.frames))


def _keeps_house(frame: FrameType) -> bool:
    is_timer = frame.f_code is threading.Timer.run.__code__
    return not is_timer and f"{_module(frame)}.".startswith(_PACKAGES)


_PACKAGES = tuple(f"{name}." for name in HOUSEKEEPING)


def of_main() -> Position | None:
    frame = live_frames.frames().get(background.main_ident)
    return Position.of_frame(frame) if frame else None


def of_threads() -> dict[int, Position]:
    """The script's, by their idents."""
    frames = live_frames.frames().items()
    return {
        ident: Position.of_frame(each) for ident, each in frames if ident not in background.idents
    }


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@functools.lru_cache(maxsize=4096)
def _methods_called(code: CodeType, offset: int) -> tuple[list[str], str | None]:
    """The attributes on the line so far, and the last of them if it is called without arguments."""
    if not {"wait", *GPU_WAITS, *COPIES} & set(code.co_names):
        return [], None
    names: list[str] = []
    bare, line_starts = None, dict(dis.findlinestarts(code))
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset:
            break
        calls = "CALL" in instruction.opname
        if instruction.offset in line_starts and not calls:
            names = []
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            bare = instruction.argval
            names.append(instruction.argval)
        elif instruction.opname != "PUSH_NULL" and not (calls and instruction.arg == 0):
            bare = None
    return names, bare
