"""Reads `/proc`. A process that is gone, or a file that this kernel lacks, reads as empty."""

import os
import re
import signal


def read(*path: object) -> str:
    return read_file("/".join(map(str, ("/proc", *path))))


def read_file(path: str | os.PathLike[str]) -> str:
    """Also for those of `/sys`."""
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def read_number(path: str | os.PathLike[str]) -> int | None:
    text = read_file(path).strip()
    return int(text) if text.isdecimal() else None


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


def blocks(pid: int, thread: int, signal_number: int) -> bool:
    """On purpose. To start a thread or a child, a program blocks all signals for a moment."""
    mask = int(fields(pid, "task", thread, "status").get("SigBlk", "0"), 16)
    is_all = bool(mask >> (signal.SIGSEGV - 1) & 1)
    return bool(mask >> (signal_number - 1) & 1) and not (is_all and thread == pid)


def target_of(pid: int, descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return ""


def pipe_or_socket_inode(pid: int, descriptor: int) -> int | None:
    match = re.fullmatch(r"(?:pipe|socket):\[(\d+)\]", target_of(pid, descriptor))
    return int(match[1]) if match else None
