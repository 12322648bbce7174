"""Everything that we replace inside a rank, and why. docs/inside-a-rank.md has the same list.

A stand-in takes the original's arguments, binds as it does, and raises what it raises.
"""

import ctypes
import enum
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, ModuleType
from typing import Any

from safelaunch_agent.rank import gaps
from safelaunch_agent.rank.startup.import_hooks import after_import

C10D = "torch.distributed.distributed_c10d"
FUTURES = "concurrent.futures._base"
WORKERS = "torch.utils.data._utils.signal_handling"


class Hook(enum.Enum):
    """The module, the name in it, and what the hook is for."""

    EXIT_CODE = "builtins", "SystemExit.code", "learn the script's status"
    EXIT = "sys", "exit", "learn the script's status"  # before Python 3.12
    JOIN_THREADS = "threading", "_shutdown", "learn that the script has returned"
    UNRAISABLE_ERROR = "sys", "unraisablehook", "hide errors that our ending causes"
    THREAD_ERROR = "threading", "excepthook", "hide errors that our ending causes"
    FSYNC = "os", "fsync", "let it succeed on the pipes that stand in for your log file"
    FDATASYNC = "os", "fdatasync", "let it succeed on the pipes that stand in for your log file"
    DEBUGGER = "pdb", "Pdb.__init__", "give pdb its prompt and its arrow keys"
    FUTURE_FAILURE = FUTURES, "Future.set_exception", "quote an error that nobody has read"
    FUTURE_RESULT = FUTURES, "Future._Future__get_result", "quote an error that nobody has read"
    FUTURE_EXCEPTION = FUTURES, "Future.exception", "quote an error that nobody has read"

    DESTROY = C10D, "destroy_process_group", "hold the barrier"
    DEFAULT_GROUP_CHANGE = C10D, "_update_default_pg", "follow the default group"
    RENDEZVOUS = C10D, "rendezvous", "give a second init fresh keys"
    GROUP_CREATION = C10D, "_new_process_group_helper", "turn the flight recorder on"
    GROUP_REGISTRATION = C10D, "_register_process_group", "tell whose GPU is late"
    STORE_CREATION = "torch.distributed.rendezvous", "_create_c10d_store", "host a private store"
    WORKER_START = WORKERS, "_set_worker_signal_handlers", "show the line of a loader's worker"
    CAPTURE_BEGIN = "torch.cuda.graphs", "CUDAGraph.capture_begin", "follow graphs"
    CAPTURE_END = "torch.cuda.graphs", "CUDAGraph.capture_end", "follow graphs"
    REPLAY = "torch.cuda.graphs", "CUDAGraph.replay", "count replays as progress"
    ACCELERATOR_CAPTURE_BEGIN = "torch.accelerator.graphs", "Graph.capture_begin", "follow graphs"
    ACCELERATOR_CAPTURE_END = "torch.accelerator.graphs", "Graph.capture_end", "follow graphs"
    ACCELERATOR_REPLAY = "torch.accelerator.graphs", "Graph.replay", "count replays as progress"


IN_TORCH = [hook for hook in Hook if hook.value[0].startswith("torch.")]

# Each gets the original first. They are looked up late, since other modules may have bound our
# stand-ins before there is a rank to speak for: with `--preload`, and in a subprocess.
handlers: dict[Hook, Callable[..., Any]] = {}


def add(hook: Hook, handler: Callable[..., Any]) -> None:
    handlers[hook] = handler
    install(hook)


@functools.cache
def install(hook: Hook) -> None:
    if hook is Hook.EXIT_CODE:
        _replace_exit_code()
    else:
        after_import(hook.value[0], functools.partial(_replace, hook))


def _replace(hook: Hook, module: ModuleType) -> None:
    _, path, purpose = hook.value
    class_name, _, name = path.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    original = getattr(owner, name, None)
    if original is None:
        if hook in IN_TORCH:
            gaps.note(f"has no {path}", purpose)
        return
    table, drop_own_frames = handlers, _drop_own_frames  # our globals may go before the last call

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        try:
            handler = table.get(hook)
            return handler(original, *args, **kwargs) if handler else original(*args, **kwargs)
        except BaseException as error:
            drop_own_frames(error)
            raise

    is_builtin = isinstance(original, BuiltinFunctionType)
    setattr(owner, name, _like_builtin(stand_in, original) if is_builtin else stand_in)


def without_own_frames(generator: Iterator[Any]) -> Iterator[Any]:
    """For a handler's generator, which runs only after its stand-in has returned."""
    try:
        yield from generator
    except Exception as error:
        _drop_own_frames(error)
        raise


def _drop_own_frames(error: BaseException) -> None:
    kept, trace = [], error.__traceback__
    while trace:
        if not str(trace.tb_frame.f_globals.get("__name__")).startswith("safelaunch_agent."):
            kept.append(trace)
        trace = trace.tb_next
    for each in reversed(kept):
        each.tb_next, trace = trace, each
    error.__traceback__ = trace


def _like_builtin(function: Callable[..., Any], original: Any) -> object:
    """Unlike a Python function, it does not become a method when a class holds it."""

    class Builtin:
        __call__ = staticmethod(function)
        __repr__ = staticmethod(original.__repr__)
        __reduce__ = staticmethod(original.__reduce__)

    return functools.update_wrapper(Builtin(), original)


def _replace_exit_code() -> None:
    slot, table, hook = vars(SystemExit)["code"], handlers, Hook.EXIT_CODE
    own_frame = sys._getframe

    def read(error: SystemExit) -> object:
        # A read with no Python frame beneath it is the interpreter's own, on its way out.
        if own_frame().f_back is None and hook in table:
            return table[hook](slot.__get__, error)
        return slot.__get__(error)

    # A built-in type refuses setattr; the dictionary behind its read-only view does not.
    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(read, slot.__set__, slot.__delete__, slot.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
