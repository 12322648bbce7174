"""The head's handle on the store's process: a new one for each attempt."""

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
from safelaunch_agent.runtime.tasks import first_of, in_thread, spawn

LOOK_INTERVAL = 2.0


class Store:
    def __init__(
        self, site: Site, guard: Guard, listener: socket.socket, on_end: Callable[[str], None]
    ) -> None:
        self._site = site
        self._guard = guard
        self._listener = listener
        self._on_end = on_end
        self._pid: int | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._standby_link: socket.socket | None = None
        self._standby: int | None = None
        self._closing = asyncio.Event()
        self._last_seen_running = 0.0
        self._how: str | None = None

    def open(self) -> None:
        """The ranks start at the same moment, and wait in the backlog while it imports torch."""
        self._closing.clear()
        self._how, self._last_seen_running = None, self._site.clock()
        spawn(self._run())

    def close(self) -> None:
        self._closing.set()
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)  # it holds nothing that needs saving

    def dismiss_standby(self) -> None:
        """It holds the port too."""
        if self._standby:
            os.kill(self._standby, signal.SIGKILL)
            self._reap(self._standby)
        if self._standby_link:
            self._standby_link.close()
        self._standby = self._standby_link = None

    def check(self) -> None:
        """A stopped store would leave every rank in its init, with nobody to blame."""
        now, limit = self._site.clock(), self._site.spec.timeouts.heartbeat
        if now - self._last_seen_running < LOOK_INTERVAL:
            return
        if self._pid is None or procfs.state(self._pid) != "T":
            self._last_seen_running = now
        elif now - self._last_seen_running > limit + LOOK_INTERVAL:
            self._how = f"was stopped by a signal for {limit:g} s"
            self.close()

    async def _run(self) -> None:
        await first_of(self._guard.loaded.wait(), self._closing.wait())
        if not self._guard.loaded.is_set():
            self._on_end("was never started")
            return
        try:
            pid = self._pid = self._wake_standby() or await self._start()
        except (OSError, SpawnError) as error:
            if not self._guard.alive:  # then that is the news, and not this
                await self._closing.wait()
            self._on_end(f"could not start: {error}")
            return
        self._site.helpers.add(pid)
        self._site.console.event("store opened", pid=pid)
        if self._closing.is_set():
            self.close()
        # Reaped on the loop, so that `close` never signals a pid that is free again.
        await in_thread(os.waitid, os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        self._pid, how = None, describe_end(self._reap(pid))
        if self._standby_link and (name := await in_thread(self._standby_link.recv, 16)):
            self._standby = int(name)  # the store's death has made it our child
            self._site.helpers.add(self._standby)
        self._site.console.event("store closed")
        self._on_end(self._how or how)

    def _wake_standby(self) -> int | None:
        with contextlib.suppress(OSError):
            if self._standby_link and self._standby:
                self._standby_link.send(b"!")
                pid, self._standby = self._standby, None
                return pid
        self.dismiss_standby()
        return None

    async def _start(self) -> int:
        spec, descriptors = self._site.spec, [self._listener.fileno(), self._guard.lifeline]
        patience = spec.timeouts.longest_shutdown + IMPATIENT_SILENCE
        if spec.preload:
            return await self._guard.spawn(ForkStore(patience), descriptors, None)
        with contextlib.ExitStack() as theirs:
            if spec.restarts_expected:
                self._standby_link, end = socket.socketpair()
                descriptors.append(theirs.enter_context(end).fileno())
            self._process = linux.start_helper(
                "safelaunch_agent.runtime.store_process",
                [patience, *descriptors],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
            )
        return self._process.pid

    def _reap(self, pid: int) -> int:
        self._site.helpers.discard(pid)
        if self._process and self._process.pid == pid:
            return self._process.wait()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
