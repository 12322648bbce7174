"""Measures from outside what keeps a rank from running: CPUs, a quota, a neighbour or swap."""

import contextlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

from safelaunch_agent.model.slowness import Contention
from safelaunch_agent.model.wording import printable
from safelaunch_agent.probes import cgroup, process_tree, procfs

NOTICEABLE = 0.05  # of the time
FAULTS_PER_SECOND = 10
NEIGHBOURS_SECONDS, NEIGHBOURS_SHARE = 0.5, 0.2


@dataclass(frozen=True)
class Counters:
    pid: int
    time: float
    cpu_wait: float
    throttled: float
    major_faults: int


def read(pid: int) -> Counters:
    _, waited, *_ = procfs.read(pid, "schedstat").split() or ("0", "0")
    stat = procfs.read(pid, "stat").rpartition(") ")[2].split()
    faults = int(stat[9]) if stat else 0
    return Counters(pid, time.monotonic(), int(waited) / 1e9, cgroup.time_throttled(pid), faults)


def between(before: Counters, after: Counters) -> Contention:
    if before.pid != after.pid or not (seconds := after.time - before.time):
        return Contention()
    swapped = int(procfs.fields(after.pid, "status").get("VmSwap", "0").split()[0])
    return Contention(
        min(max(after.cpu_wait - before.cpu_wait, 0) / seconds, 1),
        len(_cpus_of(after.pid)),
        after.throttled - before.throttled >= NOTICEABLE * seconds,
        swaps=swapped > 0
        and after.major_faults - before.major_faults > FAULTS_PER_SECOND * seconds,
    )


def find_neighbours(pids: Iterable[int]) -> dict[int, str]:
    """For each, the busiest process on its CPUs that does not descend from ours. It blocks."""
    ours = {os.getpid(), *(each.pid for each in process_tree.below(os.getpid()))}
    before = _cpu_times()
    time.sleep(NEIGHBOURS_SECONDS)
    busy = []
    for process, cpu in _cpu_times().items():
        used = cpu - before.get(process, cpu)
        with contextlib.suppress(psutil.Error):
            if used >= NEIGHBOURS_SHARE * NEIGHBOURS_SECONDS and process.pid not in ours:
                name = f"pid {process.pid} ({printable(process.name())})"
                busy.append((used, process.cpu_num(), name))
    busy.sort(reverse=True)
    return {pid: next((name for _, cpu, name in busy if cpu in _cpus_of(pid)), "") for pid in pids}


def _cpu_times() -> dict[psutil.Process, float]:
    times = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            times[process] = sum(process.cpu_times()[:2])
    return times


def _cpus_of(pid: int) -> set[int]:
    try:
        return os.sched_getaffinity(pid)
    except OSError:
        return set()
