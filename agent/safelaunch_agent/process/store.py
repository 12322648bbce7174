"""The head's handle on the store's process: a new one for each attempt."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Callable
from typing import NoReturn

from safelaunch_agent.model.events import StoreExited, StoreSeen
from safelaunch_agent.model.timeouts import IMPATIENT_SILENCE, Timeouts
from safelaunch_agent.model.wording import describe_end
from safelaunch_agent.net import ip
from safelaunch_agent.output.console import Console
from safelaunch_agent.probes import procfs, tcp_traffic
from safelaunch_agent.process.guard import Guard, SpawnError
from safelaunch_agent.process.guard_messages import ForkStore
from safelaunch_agent.process.store_process import StoreConfig
from safelaunch_agent.system import helpers
from safelaunch_agent.system.helpers import Helper
from safelaunch_agent.system.tasks import first_of, in_thread, spawn


class Store:
    def __init__(
        self,
        guard: Guard,
        listener: socket.socket,
        timeouts: Timeouts,
        keeps_standby: bool,
        console: Console,
        post: Callable[[StoreSeen | StoreExited], None],
    ) -> None:
        """A standby is the next attempt's store, forked in advance."""
        self._guard = guard
        self._listener = listener
        tcp_traffic.served_ports.add(ip.port_of(listener))
        self._patience = timeouts.longest_shutdown + IMPATIENT_SILENCE
        self._look_interval = 2 * timeouts.beat_interval  # at most half of the limit on a stop
        self._keeps_standby = keeps_standby
        self._console = console
        self._post = post
        self._pid: int | None = None
        self._helper: Helper[int] | None = None  # the first store; standbys inherit its link
        self._standby: int | None = None
        self._closing = asyncio.Event()

    def open(self) -> None:
        """The ranks start at the same moment, and wait in the backlog while it imports torch."""
        self._closing.clear()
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
        if self._helper:
            self._helper.link.hang_up()
        self._standby = None

    async def _run(self) -> None:
        await first_of(self._guard.loaded.wait(), self._closing.wait())
        if not self._guard.loaded.is_set():
            self._post(StoreExited("was never started"))
            return
        try:
            pid = self._pid = self._wake_standby() or await self._start()
        except (OSError, SpawnError) as error:
            if not self._guard.alive:  # then that is the news, and not this
                await self._closing.wait()
            self._post(StoreExited(f"could not start: {error}"))
            return
        helpers.pids.add(pid)
        self._console.event("store opened", pid=pid)
        if self._closing.is_set():
            self.close()
        # Reaped on the loop, so that `close` never signals a pid that is free again.
        exited = in_thread(os.waitid, os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        await first_of(exited, self._report_stops(pid))
        self._pid, how = None, describe_end(self._reap(pid))
        with contextlib.suppress(EOFError):
            if self._helper and self._keeps_standby:
                self._standby = await in_thread(self._helper.link.receive)
                helpers.pids.add(self._standby)  # the store's death has made it our child
        self._console.event("store closed")
        self._post(StoreExited(how))

    async def _report_stops(self, pid: int) -> NoReturn:
        stopped = False
        while True:
            await asyncio.sleep(self._look_interval)
            was_stopped, stopped = stopped, procfs.state(pid) == "T"
            if stopped != was_stopped:
                self._post(StoreSeen(stopped))

    def _wake_standby(self) -> int | None:
        if self._helper and self._standby and self._helper.link.send(None):
            pid, self._standby = self._standby, None
            return pid
        self.dismiss_standby()
        return None

    async def _start(self) -> int:
        listener, lifeline = self._listener.fileno(), self._guard.lifeline
        if self._guard.forks:
            return await self._guard.spawn(ForkStore(self._patience), [listener, lifeline], None)
        self._helper = Helper(
            helpers.python_command("safelaunch_agent.process.store_process"),
            StoreConfig(self._patience, listener, lifeline, self._keeps_standby),
            int,
            [listener, lifeline],
            stdin=subprocess.DEVNULL,
        )
        return self._helper.pid

    def _reap(self, pid: int) -> int:
        if self._helper and self._helper.pid == pid:
            return self._helper.wait()
        helpers.pids.discard(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
