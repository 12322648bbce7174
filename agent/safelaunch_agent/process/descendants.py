"""Signals the job's processes, and ends them."""

import contextlib
import os
import signal
from collections.abc import Iterable

import psutil
from psutil import Process

from safelaunch_agent.diagnosis.ranks.orphans import Escalation, Force
from safelaunch_agent.probes.process_tree import below, is_cleaner
from safelaunch_agent.system import helpers


def adopted() -> list[Process]:
    """The job's processes once its guard is dead. None of them is ever in our own session."""
    found = []
    for child in Process().children():
        with contextlib.suppress(OSError):
            ours = child.pid in helpers.pids or os.getsid(child.pid) == os.getsid(0)
            if not ours and os.waitpid(child.pid, os.WNOHANG)[0] == 0:
                found += [child, *below(child.pid)]
    return found


def send_signal(processes: Iterable[Process], number: int) -> None:
    """psutil checks the start time, so a process that has taken over a pid is never hit."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            stopped = process.status() == psutil.STATUS_STOPPED
            process.send_signal(number)
            if stopped:
                process.send_signal(signal.SIGCONT)


class Sweeper:
    def __init__(self, now: float, kill_now: bool = False) -> None:
        self._escalation = Escalation(now, kill_now)
        self._warned: set[Process] = set()

    def step(self, processes: list[Process], now: float) -> bool:
        """Call it until none is left, or until it gives up, which it says by returning True."""
        others = [each for each in processes if not is_cleaner(each)]
        force = self._escalation.force(bool(others), now)
        if force is Force.TERM:
            send_signal(set(others) - self._warned, signal.SIGTERM)
            self._warned.update(others)
        else:
            send_signal(others if force is Force.KILL else processes, signal.SIGKILL)
        return force is Force.GIVE_UP
