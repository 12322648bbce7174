"""Reads `/proc`. A process that is gone, or a file that this kernel lacks, reads as empty."""

import contextlib
import os
import platform
import re
import struct
from collections.abc import Container

from safelaunch_agent.diagnosis.holders import Wait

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


def read(*path: object) -> str:
    try:
        with open("/".join(map(str, ("/proc", *path))), errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def fields(*path: object) -> dict[str, str]:
    pairs = (line.partition(":") for line in read(*path).splitlines())
    return {name: value.strip() for name, _, value in pairs}


def numbered_entries(*path: object) -> list[int]:
    try:
        return [int(name) for name in os.listdir("/".join(map(str, ("/proc", *path))))]
    except OSError:
        return []


def state(pid: int) -> str:
    """One letter. A process that a debugger has stopped is "t", not "T"."""
    status = fields(pid, "status")
    letter = status.get("State", "")[:1]
    return "t" if letter == "T" and status.get("TracerPid", "0") != "0" else letter


def catches(pid: int, signal_number: int) -> bool:
    return bool(int(fields(pid, "status").get("SigCgt", "0"), 16) >> (signal_number - 1) & 1)


def pipe_or_socket_inode(pid: int, descriptor: int) -> int | None:
    with contextlib.suppress(OSError):
        target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
        if match := re.fullmatch(r"(?:pipe|socket):\[(\d+)\]", target):
            return int(match[1])
    return None


def sleep_of(pid: int, thread: int) -> tuple[int | None, float] | None:
    """For a thread in a plain sleep: its clock and its deadline, or None and its whole length."""
    number, *words = read(pid, "task", thread, "syscall").split() or [""]
    call, arguments = _NAMES.get(number), [int(word, 16) for word in words]
    if call == "clock_nanosleep":
        clock, address = arguments[0] if arguments[1] & _ABSOLUTE_TIME else None, arguments[2]
    elif call in ("select", "pselect6") and arguments[0] == 0:  # Python's, before 3.11
        clock, address = None, arguments[4]
    else:
        return None
    with contextlib.suppress(OSError, struct.error), open(f"/proc/{pid}/mem", "rb", 0) as memory:
        return clock, struct.unpack("q", os.pread(memory.fileno(), 8, address))[0]
    return None


def wait_of(pid: int, thread: int, tcp_inodes: Container[int]) -> Wait:
    """Whatever cannot be shown to be blocked for good counts as timed, which gets more patience."""
    number, *words = read(pid, "task", thread, "syscall").split() or [""]
    call, arguments = _NAMES.get(number), [int(word, 16) for word in words]
    if call == "pause" or (call == "futex" and arguments[3] == 0):
        return Wait.LOCK
    if call in ("wait4", "waitid"):
        return Wait.PROCESS
    if call in ("read", "write", "recvfrom"):
        inode = pipe_or_socket_inode(pid, arguments[0])
        return Wait.TIMED if inode is None or inode in tcp_inodes else Wait.PROCESS
    if call in _POLL_TIMEOUTS:
        position, untimed = _POLL_TIMEOUTS[call]
        timeout = arguments[position] & _MINUS_ONE if untimed else arguments[position]
        return Wait.PROCESS if timeout == untimed else Wait.TIMED
    return Wait.TIMED
