"""Reads from a thread's system call whether it can wake up by itself, and when."""

import contextlib
import os
import platform
import struct
import time
from collections.abc import Container

import psutil

from safelaunch_agent.diagnosis.ranks.holders import Sleep
from safelaunch_agent.probes import process_tree, procfs

# Calls that can block for good: their numbers on x86-64, and on AArch64 and RISC-V.
_CALLS = {
    "futex": (202, 98),
    "pause": (34, None),
    "read": (0, 63),
    "write": (1, 64),
    "recvfrom": (45, 207),
    "wait4": (61, 260),
    "waitid": (247, 95),
    "poll": (7, None),
    "ppoll": (271, 73),
    "select": (23, None),
    "pselect6": (270, 72),
    "epoll_wait": (232, None),
    "epoll_pwait": (281, 22),
    "clock_nanosleep": (230, 115),
}

_COLUMN = {"x86_64": 0, "aarch64": 1, "riscv64": 1}.get(platform.machine())

_NAMES = {} if _COLUMN is None else {str(row[_COLUMN]): name for name, row in _CALLS.items()}

_ABSOLUTE_TIME = 1  # a flag of clock_nanosleep

# Which argument is the timeout, and which value of it means none.
_MINUS_ONE = 0xFFFFFFFF

_POLL_TIMEOUTS = {
    "poll": (2, _MINUS_ONE),
    "ppoll": (2, 0),
    "select": (4, 0),
    "pselect6": (4, 0),
    "epoll_wait": (3, _MINUS_ONE),
    "epoll_pwait": (3, _MINUS_ONE),
}


def kind_of(pid: int, thread: int, tcp_inodes: Container[int]) -> Sleep:
    """Whatever cannot be shown to be blocked for good counts as timed, which gets more patience."""
    call, arguments = _system_call(pid, thread)
    if call == "pause" or (call == "futex" and arguments[3] == 0):
        return Sleep.LOCK
    if call in ("wait4", "waitid"):
        return Sleep.PROCESS
    if call in ("read", "write", "recvfrom"):
        inode = procfs.pipe_or_socket_inode(pid, arguments[0])
        return Sleep.TIMED if inode is None or inode in tcp_inodes else Sleep.PROCESS
    if call in _POLL_TIMEOUTS:
        position, untimed = _POLL_TIMEOUTS[call]
        timeout = arguments[position] & _MINUS_ONE if untimed else arguments[position]
        return Sleep.PROCESS if timeout == untimed else Sleep.TIMED
    return Sleep.TIMED


def outlasts_signal(pid: int, thread: int) -> bool:
    """Whether the kernel would restart its call after a handler. A socket may have a timeout."""
    call, arguments = _system_call(pid, thread)
    if call in ("read", "write"):
        return not procfs.target_of(pid, arguments[0]).startswith("socket:")
    return call in ("wait4", "waitid") or (call == "futex" and arguments[3] == 0)


def _plain_sleep(pid: int, thread: int) -> tuple[int | None, float] | None:
    """For a thread in a plain sleep: its clock and its deadline, or None and its whole length."""
    call, arguments = _system_call(pid, thread)
    if call == "clock_nanosleep":
        clock, address = arguments[0] if arguments[1] & _ABSOLUTE_TIME else None, arguments[2]
    elif call in ("select", "pselect6") and arguments[0] == 0:  # Python's, before 3.11
        clock, address = None, arguments[4]
    else:
        return None
    with contextlib.suppress(OSError, struct.error), open(f"/proc/{pid}/mem", "rb", 0) as memory:
        return clock, struct.unpack("q", os.pread(memory.fileno(), 8, address))[0]
    return None


def run_counts(processes: list[process_tree.Process], longer_than: float) -> list[str] | None:
    """How often each thread has run, if all are blocked for `longer_than` seconds yet."""
    runs = []
    for process in processes:
        for thread in procfs.numbered_entries(process.pid, "task"):
            timed = kind_of(process.pid, thread, ()) is Sleep.TIMED
            if timed and _sleep_left(process, thread) <= longer_than:
                return None
            runs.append(procfs.read(process.pid, "task", thread, "schedstat"))
    return runs


def _sleep_left(process: process_tree.Process, thread: int) -> float:
    """At the least: a sleep's length may have counted from the process's start."""
    with contextlib.suppress(psutil.Error, OSError):
        if sleep := _plain_sleep(process.pid, thread):
            clock, seconds = sleep
            age = time.time() - process.create_time()
            return seconds - (age if clock is None else time.clock_gettime(clock))
    return 0.0


def _system_call(pid: int, thread: int) -> tuple[str | None, list[int]]:
    number, *words = procfs.read(pid, "task", thread, "syscall").split() or [""]
    return _NAMES.get(number), [int(word, 16) for word in words]
