"""What an import has left beside memory. A fork would lack it, or share it with the other ranks."""

import contextlib
import ctypes
import fcntl
import gc
import os
import shutil
import signal
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from safelaunch_agent.model.timeouts import POLL
from safelaunch_agent.model.wording import some_of
from safelaunch_agent.probes import process_tree
from safelaunch_agent.process.descendants import Sweeper

FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


class Leftovers:
    """Make it before the import."""

    def __init__(self) -> None:
        self._earlier_descriptors = _descriptors()
        self._earlier_mappings = _shared_mappings()
        self._earlier_children = set(process_tree.below(os.getpid()))
        self._files: list[int] = []
        self.temporary: list[str] = []  # all that `tempfile` has been asked for

    def find(self) -> Iterator[str]:
        """Each as the end of a sentence that begins with "importing the module"."""
        if _cuda_is_initialised():
            yield "initialises CUDA, which no fork can use"
        if threads := _threads():
            yield f"starts threads ({some_of(threads)}), which no fork has"
        for child in self._children():
            yield f"starts a process ({process_tree.command_of(child)}), which no fork has"
        if any(signal.getitimer(each)[0] for each in TIMERS):
            yield "sets a timer, which no fork has"
        for path in filter(os.path.lexists, self.temporary):
            yield f"makes the temporary {path}, which all ranks would share"
        if _shared_mappings() - self._earlier_mappings:
            yield "maps shared memory, which all ranks would write to"
        opened = self._opened()
        self._files = [each for each in opened if _is_only_read(each)]
        for descriptor in opened.keys() - self._files:
            if (target := opened[descriptor]) not in STATELESS_DEVICES:
                kind = target if target.startswith("/") else f"a {target.partition(':')[0]}"
                yield f"keeps {kind} open, which all ranks would share"

    def reopen_files(self) -> None:
        """In a fork, which then has a position of its own in each."""
        for descriptor in self._files:
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)

    def remove(self) -> None:
        """After a refusal. The module's own exit handlers might wait for ever."""
        sweeper = Sweeper(time.monotonic())
        while children := [each for each in self._children() if not process_tree.is_cleaner(each)]:
            if sweeper.step(children, time.monotonic()):
                break
            time.sleep(POLL)
        for path in self.temporary:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _children(self) -> set[process_tree.Process]:
        return set(process_tree.below(os.getpid())) - self._earlier_children

    def _opened(self) -> dict[int, str]:
        if _descriptors() != self._earlier_descriptors:
            gc.collect()  # it may be only garbage that holds them
        return dict(_descriptors().items() - self._earlier_descriptors.items())


def _descriptors() -> dict[int, str]:
    targets = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own
            targets[int(number)] = os.readlink(f"/proc/self/fd/{number}")
    return targets


def _is_only_read(descriptor: int) -> bool:
    """An ordinary file, with no lock that would stay the guard's."""
    status = os.fstat(descriptor)
    return (
        stat.S_ISREG(status.st_mode)
        and status.st_dev != os.stat("/proc").st_dev
        and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        and "lock:" not in Path(f"/proc/self/fdinfo/{descriptor}").read_text()
    )


def _shared_mappings() -> set[bytes]:
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    return {line for line in lines if line.split()[1] in (b"rw-s", b"rwxs", b"-w-s")}


def _cuda_is_initialised() -> bool:
    """The driver is asked: `torch.cuda.is_available()` starts it without setting torch's flag."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def _threads() -> list[str]:
    others = [each.name for each in threading.enumerate() if each is not threading.main_thread()]
    if others:
        return others
    # A pool that can cope with a fork, as OpenBLAS's can, ends its threads before one.
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    return [each for each in _native_threads() if each not in FORK_SAFE_THREADS]


def _native_threads() -> Iterator[str]:
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            name, _, fields = (task / "stat").read_text().partition("(")[2].rpartition(")")
            exiting = int(fields.split()[6]) & 4  # PF_EXITING: it has been joined, but still shows
            if task.name != str(os.getpid()) and not exiting:
                yield name
