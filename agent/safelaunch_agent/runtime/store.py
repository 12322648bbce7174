"""The head's handle on the store's process."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Callable

from safelaunch_agent.protocol.timeouts import IMPATIENT_SILENCE
from safelaunch_agent.protocol.wording import describe_end
from safelaunch_agent.runtime import linux, procfs
from safelaunch_agent.runtime.guard import Guard, SpawnError
from safelaunch_agent.runtime.guard_messages import ForkStore
from safelaunch_agent.runtime.site import Site
from safelaunch_agent.runtime.tasks import in_thread, spawn


class Store:
    """The ranks start at the same moment, and wait in the backlog while it imports torch."""

    def __init__(
        self, site: Site, guard: Guard, listener: socket.socket, on_end: Callable[[str], None]
    ) -> None:
        self._site = site
        self._pid: int | None = None
        self._closing = asyncio.Event()
        self._last_seen_running = site.clock()
        self._how: str | None = None
        spawn(self._run(guard, listener, on_end))

    def close(self) -> None:
        self._closing.set()
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)  # it holds nothing that needs saving

    def check(self) -> None:
        """A stopped store would leave every rank in its init, with nobody to blame."""
        now, limit = self._site.clock(), self._site.spec.timeouts.heartbeat
        if now - self._last_seen_running < min(limit / 4, 5):
            return
        if self._pid is None or procfs.state(self._pid) != "T":
            self._last_seen_running = now
        elif now - self._last_seen_running > limit:
            self._how = f"was stopped by a signal for {limit:g} s"
            self.close()

    async def _run(
        self, guard: Guard, listener: socket.socket, on_end: Callable[[str], None]
    ) -> None:
        site, descriptors = self._site, [listener.fileno(), guard.lifeline]
        patience = site.spec.timeouts.longest_shutdown + IMPATIENT_SILENCE
        process = None
        try:
            if site.spec.preload:
                pid = await guard.spawn(ForkStore(patience), descriptors, None)
            else:
                process = linux.start_helper(
                    "safelaunch_agent.runtime.store_process",
                    [*descriptors, patience],
                    pass_fds=descriptors,
                    stdin=subprocess.DEVNULL,
                )
                pid = process.pid
        except (OSError, SpawnError) as error:
            if not guard.alive:  # then that is the news, and not this
                await self._closing.wait()
            on_end(f"could not start: {error}")
            return
        self._pid = pid
        site.helpers.add(pid)
        site.console.event("store opened", pid=pid)
        if self._closing.is_set():
            self.close()
        # Reaped on the loop, so that `close` never signals a pid that is free again.
        with contextlib.suppress(ChildProcessError):
            await in_thread(os.waitid, os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        self._pid = None
        returncode = process.wait() if process else os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        site.helpers.discard(pid)
        site.console.event("store closed")
        on_end(self._how or describe_end(returncode))
