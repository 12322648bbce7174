"""Tells real work from the background noise of a process that only polls."""

import math
from dataclasses import dataclass

# The lines are drawn low: to wait for an idle process costs time, to end a busy one costs data.
CPU_SHARE = 0.03
BYTES_SENT_PER_SECOND = 256  # more than a line of "still waiting" each second
BYTES_READ_PER_SECOND = 65536  # more than a monitor's look at /proc
KEEP_ALIVE_BYTES = 200  # in each second, on each socket: NCCL's RAS sends a message each way

# These tick over for as long as the process lives. What they carry for the script shows as traffic.
# NCCL's proxy even spins, for as long as an operation is pending.
HOUSEKEEPING_THREADS = ("ZMQbg", "gloo_tcp_loop", "pt_nccl_", "pt_tcpstore", "cuda-Evt", "NCCL ")


@dataclass(frozen=True)
class Usage:
    """Running totals for a tree of processes."""

    time: float
    cpu_seconds: float = 0.0
    bytes_read: int = 0
    bytes_written: int = 0
    tcp_bytes: frozenset[tuple[int, int]] = frozenset()  # socket's inode, its traffic so far
    waits_for_disk: bool = False
    sending: bool = False  # a socket holds bytes that its peer has not acknowledged
    runnable: frozenset[tuple[int, int]] = frozenset()  # a thread, and how often it has slept


def did_work(before: Usage, after: Usage) -> bool:
    return after.waits_for_disk or got_anything_done(before, after)


def got_anything_done(before: Usage, after: Usage) -> bool:
    seconds = after.time - before.time
    earlier_traffic = dict(before.tcp_bytes)
    moved = (total - earlier_traffic.get(inode, 0) for inode, total in after.tcp_bytes)
    traffic = sum(each for each in moved if each > KEEP_ALIVE_BYTES * math.ceil(seconds))
    return (
        after.cpu_seconds - before.cpu_seconds > CPU_SHARE * seconds
        or bool(before.runnable & after.runnable)  # it has wanted a CPU all the while
        or after.bytes_read - before.bytes_read > BYTES_READ_PER_SECOND * seconds
        or after.bytes_written - before.bytes_written > BYTES_SENT_PER_SECOND * seconds
        or traffic > BYTES_SENT_PER_SECOND * seconds
    )
