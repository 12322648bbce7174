"""Finds the job's processes, and ends them."""

import contextlib
import os
import signal
from collections.abc import Collection, Iterable

import psutil
from psutil import Process as Process

TERM_GRACE = 3.0
CLEANER_GRACE = 5.0
KILL_GRACE = 5.0


def below(pid: int) -> list[Process]:
    try:
        return [each for each in Process(pid).children(recursive=True) if is_alive(each)]
    except psutil.Error:
        return []


def own(pid: int) -> Process | None:
    """The process, if it descends from ours."""
    with contextlib.suppress(psutil.Error):
        if Process() in (process := Process(pid)).parents():
            return process
    return None


def adopted(other_than: Collection[int]) -> list[Process]:
    """The job's processes once its guard is dead. None of them is ever in our own session."""
    found = []
    for child in Process().children():
        with contextlib.suppress(OSError):
            ours = child.pid in other_than or os.getsid(child.pid) == os.getsid(0)
            if not ours and os.waitpid(child.pid, os.WNOHANG)[0] == 0:
                found += [child, *below(child.pid)]
    return found


def in_group(leader: int) -> list[Process]:
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == leader:
                found.append(Process(pid))
    return found


def is_alive(process: Process) -> bool:
    try:
        # A process whose main thread has ended looks like a zombie while its other threads run.
        zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return process.is_running() and not zombie
    except psutil.Error:
        return False


def command_of(process: Process) -> str:
    try:
        return " ".join(process.cmdline()) or process.name()
    except psutil.Error:
        return "?"


def is_cleaner(process: Process) -> bool:
    """These remove leaked shared memory once their clients are gone, unless a signal ends them."""
    command = command_of(process)
    program = os.path.basename(command.partition(" ")[0])
    return program == "torch_shm_manager" or "resource_tracker import main" in command


def is_loader_worker(process: Process) -> bool:
    try:
        return process.name() == "pt_data_worker"
    except psutil.Error:
        return False


def send_signal(processes: Iterable[Process], number: int) -> None:
    """psutil checks the start time, so a process that has taken over a pid is never hit."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            stopped = process.status() == psutil.STATUS_STOPPED
            process.send_signal(number)
            if stopped:
                process.send_signal(signal.SIGCONT)


class Sweeper:
    """TERM, then KILL; and the cleaners last, since they wait for all the others."""

    def __init__(self, now: float, kill_now: bool = False) -> None:
        self._kill_at = now if kill_now else now + TERM_GRACE
        self._others_seen = now
        self._warned: set[Process] = set()

    def step(self, processes: list[Process], now: float) -> bool:
        """Call it until none is left, or until it gives up, which it says by returning True."""
        others = [each for each in processes if not is_cleaner(each)]
        if now >= self._kill_at:
            send_signal(others, signal.SIGKILL)
        else:
            send_signal(set(others) - self._warned, signal.SIGTERM)
            self._warned.update(others)
        if others and now < self._kill_at + KILL_GRACE:
            self._others_seen = now
        if now >= self._others_seen + CLEANER_GRACE:
            send_signal(processes, signal.SIGKILL)
        return now >= self._others_seen + CLEANER_GRACE + 1
