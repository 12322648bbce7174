"""Measures the CPU, disk and network work of a tree of processes, from outside."""

import contextlib
import time
from collections.abc import Container, Iterable

import psutil

from safelaunch_agent.diagnosis.ranks.work import HOUSEKEEPING_THREADS, Usage
from safelaunch_agent.probes import procfs, tcp_traffic


def measure(
    processes: Iterable[psutil.Process],
    ignored_threads: Container[int] = (),
    sockets: dict[int, tuple[int, int]] | None = None,
) -> Usage:
    """Several measurements at one moment can share one reading of `sockets`."""
    cpu, read, written, waits_for_disk = 0.0, 0, 0, False
    inodes: set[int | None] = set()
    runnable = set()
    for process in processes:
        pid = process.pid
        with contextlib.suppress(OSError, psutil.Error):
            # Totals less the ignored, so that threads and children which come and go are counted.
            times = process.cpu_times()
            cpu += time.clock_gettime(_cpu_clock(pid)) + times.children_user + times.children_system
        io = procfs.fields(pid, "io")
        read += int(io.get("rchar", 0)) + int(io.get("read_bytes", 0))
        written += int(io.get("wchar", 0))
        for thread in procfs.numbered_entries(pid, "task"):
            status = procfs.fields(pid, "task", thread, "status")
            if thread in ignored_threads or status.get("Name", "").startswith(HOUSEKEEPING_THREADS):
                io = procfs.fields(pid, "task", thread, "io")
                cpu -= (
                    int(procfs.read(pid, "task", thread, "schedstat").partition(" ")[0] or 0) / 1e9
                )
                read -= int(io.get("rchar", 0)) + int(io.get("read_bytes", 0))
                written -= int(io.get("wchar", 0))
            else:
                waits_for_disk |= status.get("State", "").startswith("D")
                if status.get("State", "").startswith("R"):
                    runnable.add((thread, int(status.get("voluntary_ctxt_switches", 0))))
        descriptors = procfs.numbered_entries(pid, "fd")
        inodes.update(procfs.pipe_or_socket_inode(pid, each) for each in descriptors)
    sockets = tcp_traffic.bytes_by_inode() if sockets is None else sockets
    own = {inode: counts for inode, counts in sockets.items() if inode in inodes}
    traffic = frozenset((inode, moved) for inode, (moved, _) in own.items())
    sending = any(queued for _, queued in own.values())
    now = time.monotonic()
    return Usage(now, cpu, read, written, traffic, waits_for_disk, sending, frozenset(runnable))


def _cpu_clock(pid: int) -> int:
    """clock_getcpuclockid(3). It counts nanoseconds, where `/proc` counts hundredths of seconds."""
    return (~pid << 3) | 2
