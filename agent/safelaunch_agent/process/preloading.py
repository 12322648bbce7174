"""Imports the modules of `--preload`, and makes sure that a fork is as good as a fresh start."""

import contextlib
import ctypes
import importlib
import os
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from safelaunch_agent.model.stacks import is_installed
from safelaunch_agent.model.wording import some_of
from safelaunch_agent.rank.startup.import_hooks import after_import
from safelaunch_agent.rank.startup.own_imports import scripts_folder

FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
MEND = "leave it out of --preload"


class Refusal(Exception):
    pass


def load(modules: Sequence[str]) -> Callable[[], None]:
    """Returns what a fork must call to get random streams of its own."""
    seeds = _Seeds()
    with _scripts_folder_on_path(), seeds.watch():
        for name in modules:
            try:
                importlib.import_module(name)
            except BaseException as error:
                raise Refusal(f"importing {name} raised {error!r}{_explain(error)}") from None
            _check_forkable(name)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    return seeds.renew


def _explain(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return "; check the name, and the environment"
    frames = traceback.extract_tb(error.__traceback__)
    last = next((each for each in frames[:0:-1] if not is_installed(each.filename)), frames[-1])
    hint = f"; RANK and its kin are not yet set, so {MEND}" if isinstance(error, KeyError) else ""
    return f" at {last.filename}:{last.lineno}{hint}"


@contextlib.contextmanager
def _scripts_folder_on_path() -> Iterator[None]:
    folder = os.path.abspath(scripts_folder())
    sys.path.insert(0, folder)
    yield
    with contextlib.suppress(ValueError):
        sys.path.remove(folder)


def _check_forkable(name: str) -> None:
    if _cuda_is_initialised():
        raise Refusal(f"importing {name} initialises CUDA, which no fork can use; {MEND}")
    others = [each.name for each in threading.enumerate() if each is not threading.main_thread()]
    if not others:
        # A pool that can cope with a fork, as OpenBLAS's can, ends its threads before one.
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        others = [each for each in _native_threads() if each not in FORK_SAFE_THREADS]
    if others:
        raise Refusal(
            f"importing {name} starts threads ({some_of(others)}), which no fork has; {MEND}"
        )


def _cuda_is_initialised() -> bool:
    """The driver is asked: `torch.cuda.is_available()` starts it without setting torch's flag."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def _native_threads() -> Iterator[str]:
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            name, _, fields = (task / "stat").read_text().partition("(")[2].rpartition(")")
            exiting = int(fields.split()[6]) & 4  # PF_EXITING: it has been joined, but still shows
            if task.name != str(os.getpid()) and not exiting:
                yield name


class _Seeds:
    """A stream that a module has seeded would be the same on fresh ranks too, so it stays."""

    def __init__(self) -> None:
        self._python_seeded = False
        self._python_state = random.getstate()
        self._torch_seed: int | None = None

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        seed = random.seed

        def note_and_seed(value: Any = None, *args: Any, **kwargs: Any) -> None:
            self._python_seeded = value is not None
            seed(value, *args, **kwargs)

        random.seed = note_and_seed  # type: ignore[assignment]
        after_import("torch", self._note_torchs_first_seed)
        yield
        random.seed, self._python_state = seed, random.getstate()

    def _note_torchs_first_seed(self, torch: ModuleType) -> None:
        self._torch_seed = torch.initial_seed()

    def renew(self) -> None:
        if self._python_seeded:  # any fork reseeds it
            random.setstate(self._python_state)
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy.random")
        if torch and torch.initial_seed() == self._torch_seed:
            torch.default_generator.seed()
        if numpy and numpy.mtrand._rand._bit_generator._seed_seq is not None:
            numpy.seed()
