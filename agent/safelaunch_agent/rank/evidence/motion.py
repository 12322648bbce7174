"""Tells a main thread that stands in one native call from one that keeps coming back to it.

Stacks cannot: a loop of graph replays is found in `synchronize()` at every look. So the interpreter
is asked to post a semaphore from the main thread, which it does at its next bytecode. No Python
code of ours runs there, so neither a profiler nor a trace function sees it.
"""

import ctypes
import time

from safelaunch_agent.rank import background

SEMAPHORE_SIZE = 64
SPINNING_SHARE = 0.03  # of a core; a spinning wait gets little of a crowded one


class Motion:
    def __init__(self, settling_time: float) -> None:
        self._settling_time = settling_time
        self._libc = ctypes.PyDLL(None)
        self._libc.malloc.restype = ctypes.c_void_p
        # Never freed: the last request may be carried out while the interpreter finalises.
        self._semaphore = ctypes.c_void_p(self._libc.malloc(SEMAPHORE_SIZE))
        self._libc.sem_init(self._semaphore, 0, 1)
        self._cpu_clock = time.pthread_getcpuclockid(background.main_ident)
        self._asked = True
        self._moved_at = self._cpu_then = 0.0
        self.stands_still = self.spins = False

    def poll(self) -> bool:
        """Whether the main thread has run any Python since the last call."""
        now, cpu = time.monotonic(), time.clock_gettime(self._cpu_clock)
        moved = not self._asked or self._libc.sem_trywait(self._semaphore) == 0
        if moved:
            self._asked = self._libc.Py_AddPendingCall(self._libc.sem_post, self._semaphore) == 0
            self._moved_at, self._cpu_then = now, cpu
        rest = now - self._moved_at
        self.stands_still = rest >= self._settling_time
        self.spins = self.stands_still and cpu - self._cpu_then > SPINNING_SHARE * rest
        return moved
