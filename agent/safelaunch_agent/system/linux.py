"""Process controls that Python's library lacks."""

import ctypes
import os
import resource
import signal
from collections.abc import Sequence

HOST = os.uname().nodename

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36

# SLURM and terminals send these to whole trees of processes, our helpers included.
TREE_SIGNALS = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)

_libc = ctypes.CDLL(None)


def adopt_orphans(wanted: bool = True) -> None:
    _libc.prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(wanted), 0, 0, 0)


def signal_at_parents_death(number: int, parent: int) -> None:
    _libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(number), 0, 0, 0)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def signal_thread(pid: int, thread: int, number: int) -> None:
    if not hasattr(_libc, "tgkill"):  # before glibc 2.30; the kernel then prefers that thread
        if os.path.exists(f"/proc/{pid}/task/{thread}"):
            os.kill(thread, number)
    elif _libc.tgkill(pid, thread, number):
        raise ProcessLookupError(thread)


def not_ignored(numbers: Sequence[int]) -> list[int]:
    """An "ignore" that was inherited, as from nohup, is respected."""
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
