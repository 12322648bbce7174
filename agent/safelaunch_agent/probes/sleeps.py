"""Reads from each thread's system call who could wake it, and when its timeout runs out."""

import os
import platform
import signal
import struct
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from safelaunch_agent.diagnosis.ranks.wakers import Waiter, Waker
from safelaunch_agent.probes import process_tree, procfs
from safelaunch_agent.probes.far_ends import FarEnds

# The calls that we can read: their numbers on x86-64, and on AArch64 and RISC-V.
_CALLS = {
    "futex": (202, 98),
    "pause": (34, None),
    "rt_sigsuspend": (130, 133),
    "rt_sigtimedwait": (128, 137),
    "read": (0, 63),
    "write": (1, 64),
    "readv": (19, 65),
    "writev": (20, 66),
    "recvfrom": (45, 207),
    "sendto": (44, 206),
    "recvmsg": (47, 212),
    "sendmsg": (46, 211),
    "accept": (43, 202),
    "accept4": (288, 242),
    "wait4": (61, 260),
    "waitid": (247, 95),
    "poll": (7, None),
    "ppoll": (271, 73),
    "select": (23, None),
    "pselect6": (270, 72),
    "epoll_wait": (232, None),
    "epoll_pwait": (281, 22),
    "epoll_pwait2": (441, 441),
    "nanosleep": (35, 101),
    "clock_nanosleep": (230, 115),
}
_COLUMN = {"x86_64": 0, "aarch64": 1, "riscv64": 1}.get(platform.machine())
_NAMES = {} if _COLUMN is None else {str(row[_COLUMN]): name for name, row in _CALLS.items()}
_NAMES["running"] = "running"

# Which argument is the timeout: a number of milliseconds, or else the address of a time.
_MILLISECONDS = {"poll": 2, "epoll_wait": 3, "epoll_pwait": 3}
_TIME_ADDRESS = {
    "nanosleep": 0,
    "clock_nanosleep": 2,
    "rt_sigtimedwait": 2,
    "ppoll": 2,
    "futex": 3,
    "epoll_pwait2": 3,
    "select": 4,
    "pselect6": 4,
}
_TIMER_ABSTIME = 1
_FUTEX_COMMAND, _FUTEX_PRIVATE, _FUTEX_REALTIME = 127, 128, 256
_POLLED = struct.Struct("i4x")


def look(processes: Sequence[process_tree.Process]) -> list[Waiter]:
    """Whatever else than `processes` could wake one of their threads is outside."""
    ends = FarEnds(each.pid for each in processes)
    return [waiter for process in processes for waiter in _waiters_of(process, ends)]


def outlasts_signal(pid: int, thread: int) -> bool:
    """Whether the kernel would restart its call after a handler. A socket may have a timeout."""
    call = _SystemCall.of(pid, thread)
    if call.name in ("read", "write"):
        return not procfs.target_of(pid, call.arguments[0]).startswith("socket:")
    return call.name in ("wait4", "waitid") or (call.name == "futex" and call.arguments[3] == 0)


def waits_for_signal(pid: int, thread: int) -> bool:
    return _SystemCall.of(pid, thread).name == "rt_sigtimedwait"


def _waiters_of(process: process_tree.Process, ends: FarEnds) -> Iterator[Waiter]:
    pid = process.pid
    for thread in procfs.numbered_entries(pid, "task"):
        call, soonest, latest, age = _SystemCall.of(pid, thread), 0.0, 0.0, 0.0
        try:
            waker, age = call.waker(ends), time.time() - process.create_time()
            if timeout := call.timeout():
                waker, (soonest, latest) = max(waker, Waker.TIMER), _time_left(age, *timeout)
        except (OSError, OverflowError, struct.error, psutil.Error):
            waker = Waker.OUTSIDE
        status = procfs.fields(pid, "task", thread, "status")
        if status.get("State", "Z")[0] not in "ZX":
            sleeps = int(status.get("voluntary_ctxt_switches", 0))
            io = procfs.fields(pid, "task", thread, "io")
            yield Waiter(
                pid,
                thread,
                waker,
                soonest,
                latest,
                status["Name"],
                sleeps,
                age,
                call.only_sleeps,
                read=int(io.get("rchar", 0)),
                written=int(io.get("wchar", 0)),
            )


def _time_left(age: float, seconds: float, clock: int | None) -> tuple[float, float]:
    """A length may have counted from any moment since the process started."""
    if clock is None:
        return seconds - age, seconds
    left = max(seconds - time.clock_gettime(clock), 0)
    return left, left


@dataclass(frozen=True)
class _SystemCall:
    pid: int
    name: str  # empty if we do not know it, or may not read it
    arguments: list[int]

    @classmethod
    def of(cls, pid: int, thread: int) -> "_SystemCall":
        number, *words = procfs.read(pid, "task", thread, "syscall").split() or [""]
        return cls(pid, _NAMES.get(number, ""), [int(word, 16) for word in words])

    @property
    def only_sleeps(self) -> bool:
        selects_nothing = self.name in ("select", "pselect6") and not self.arguments[0]
        return selects_nothing or self.name in ("nanosleep", "clock_nanosleep")

    def waker(self, ends: FarEnds) -> Waker:
        """Apart from its timeout."""
        if self.only_sleeps and ends.is_locked_out(self.pid):  # it sleeps between two tries
            return Waker.OUTSIDE
        match self.name:
            case "":
                return Waker.OUTSIDE
            case "running" | "nanosleep" | "clock_nanosleep":
                return Waker.TIMER
            case "futex":
                return Waker.THREAD if self.arguments[1] & _FUTEX_PRIVATE else Waker.PROCESS
            case "pause" if procfs.catches(self.pid, signal.SIGALRM):  # an alarm does not show
                return Waker.OUTSIDE
            case "wait4" | "waitid" | "pause" | "rt_sigsuspend" | "rt_sigtimedwait":
                return Waker.PROCESS
        wakers = (ends.waker_of(self.pid, each) for each in self._descriptors() if each >= 0)
        return max(wakers, default=Waker.THREAD)

    def timeout(self) -> tuple[float, int | None] | None:
        """A moment and its clock, or a length and None."""
        name, arguments = self.name, self.arguments
        if name in _MILLISECONDS:
            milliseconds = arguments[_MILLISECONDS[name]] & 0xFFFFFFFF
            return (milliseconds / 1000, None) if milliseconds < 2**31 else None
        if name not in _TIME_ADDRESS or not (address := arguments[_TIME_ADDRESS[name]]):
            return None
        whole, fraction = struct.unpack("qq", self._memory(address, 16))
        seconds = whole + fraction / (1e6 if name == "select" else 1e9)
        if name == "clock_nanosleep" and arguments[1] & _TIMER_ABSTIME:
            return seconds, arguments[0]
        if name == "futex" and arguments[1] & _FUTEX_COMMAND:  # only FUTEX_WAIT takes a length
            is_realtime = arguments[1] & _FUTEX_REALTIME
            return seconds, time.CLOCK_REALTIME if is_realtime else time.CLOCK_MONOTONIC
        return seconds, None

    def _descriptors(self) -> list[int]:
        first, *rest = self.arguments
        if self.name in ("poll", "ppoll"):
            polled = self._memory(first, _POLLED.size * (rest[0] & 0xFFFFFFFF))
            return [descriptor for (descriptor,) in _POLLED.iter_unpack(polled)]
        count = first & 0xFFFFFFFF
        if self.name in ("select", "pselect6"):
            sets = (self._memory(each, (count + 7) // 8) for each in rest[:3] if each)
            masks = [int.from_bytes(each, "little") for each in sets]
            return [each for each in range(count) if any(mask >> each & 1 for mask in masks)]
        return [count]

    def _memory(self, address: int, size: int) -> bytes:
        with open(f"/proc/{self.pid}/mem", "rb", 0) as memory:
            return os.pread(memory.fileno(), size, address)
