"""A node's handle on the store's process: a new one for each attempt."""

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import Callable
from typing import NoReturn

from safelaunch_agent.model.events import StoreExited, StoreSeen
from safelaunch_agent.model.shortages import Resource, Shortage
from safelaunch_agent.model.timeouts import IMPATIENT_SILENCE, Timeouts
from safelaunch_agent.model.wording import describe_end
from safelaunch_agent.net import ip
from safelaunch_agent.output.console import Console
from safelaunch_agent.probes import procfs, shortages, tcp_traffic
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
        console: Console,
        post: Callable[[StoreSeen | StoreExited], None],
    ) -> None:
        self._guard = guard
        self._listener = listener
        tcp_traffic.served_ports.add(ip.port_of(listener))
        self._patience = timeouts.longest_shutdown + IMPATIENT_SILENCE
        self._look_interval = 2 * timeouts.beat_interval  # at most half of the limit on a stop
        self._native_only = True  # see `store_process._load_natively`
        self._console = console
        self._post = post
        self._pid: int | None = None
        self._helper: Helper[None] | None = None  # unless the guard has forked the store
        self._closing = asyncio.Event()
        self.shortage: Shortage | None = None  # in this attempt

    def open(self) -> None:
        """The ranks start at the same moment, and wait in the backlog while it loads torch."""
        self._closing.clear()
        spawn(self._run())

    def close(self) -> None:
        self._closing.set()
        self.shortage = None
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)  # it holds nothing that needs saving

    def look_for_shortage(self) -> None:
        """Also while all seems well: each client that gives up frees a descriptor."""
        if self._pid and not (self.shortage or self._closing.is_set()):
            limit = shortages.descriptor_limit_reached(self._pid)
            self.shortage = Shortage(Resource.DESCRIPTORS, limit) if limit else None

    async def _run(self) -> None:
        await first_of(self._guard.loaded.wait(), self._closing.wait())
        if not self._guard.loaded.is_set():
            self._post(StoreExited("was never started"))
            return
        try:
            pid = self._pid = await self._start()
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
        self._pid, returncode = None, self._reap(pid)
        if self._has_failed_natively(returncode):
            self._native_only = False
            await self._run()
            return
        self._console.event("store closed")
        self._post(StoreExited(describe_end(returncode)))

    async def _report_stops(self, pid: int) -> NoReturn:
        stopped = False
        while True:
            await asyncio.sleep(self._look_interval)
            self.look_for_shortage()
            was_stopped, stopped = stopped, procfs.state(pid) == "T"
            if stopped != was_stopped:
                self._post(StoreSeen(stopped))

    def _has_failed_natively(self, returncode: int) -> bool:
        helper, self._helper = self._helper, None
        if helper is None:
            return False
        try:
            helper.link.receive()  # sent once torch has loaded
        except EOFError:
            return self._native_only and returncode != -signal.SIGKILL
        finally:
            helper.link.hang_up()
        return False

    async def _start(self) -> int:
        listener, lifeline = self._listener.fileno(), self._guard.lifeline
        if self._guard.forks:
            return await self._guard.spawn(ForkStore(self._patience), [listener, lifeline], None)
        self._helper = Helper(
            helpers.python_command("safelaunch_agent.process.store_process"),
            StoreConfig(self._patience, listener, lifeline, self._native_only),
            None,
            [listener, lifeline],
            stdin=subprocess.DEVNULL,
        )
        return self._helper.pid

    def _reap(self, pid: int) -> int:
        if self._helper:
            return self._helper.wait()
        helpers.pids.discard(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
