"""The agent's handle on the child that asks NVML, where any call may block for ever."""

import asyncio
import contextlib
import ctypes
import os
import subprocess
import threading

import msgspec

from safelaunch_agent.protocol.gpus import Gpu
from safelaunch_agent.runtime import linux
from safelaunch_agent.runtime.site import Site
from safelaunch_agent.runtime.tasks import in_thread

DEATH_TIMEOUT = 0.5


class GpuWatch:
    """One serves one attempt, from its start: an Xid is told only to those who listen then."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._child: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):  # most often, there is no such library
            ctypes.CDLL("libnvidia-ml.so.1")
            self._child = linux.start_helper(
                "safelaunch_agent.runtime.gpu_watch_process",
                [os.getpid()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
            )
            site.helpers.add(self._child.pid)
        self._asking = threading.Lock()

    async def look(self, patience: float) -> list[Gpu]:
        """`patience` is for each GPU. If NVML as a whole is stuck, this does not return."""
        return await in_thread(self._ask, self._child, patience) if self._child else []

    def _ask(self, child: subprocess.Popen[bytes], patience: float) -> list[Gpu]:
        assert child.stdin and child.stdout
        with self._asking, contextlib.suppress(OSError, msgspec.DecodeError):  # it found no driver
            child.stdin.write(b"%f\n" % patience)
            return msgspec.json.decode(child.stdout.readline(), type=list[Gpu])
        return []

    async def close(self) -> None:
        """A child that is stuck in the driver outlives SIGKILL. It holds nothing of the job's."""
        if child := self._child:
            self._child = None
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.shield(in_thread(child.wait, DEATH_TIMEOUT))
                self._site.helpers.discard(child.pid)
