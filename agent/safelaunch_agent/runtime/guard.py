"""The agent's handle on its guard."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable

from safelaunch_agent.protocol.events import Fault, NodeEvent, Signalled, Source
from safelaunch_agent.protocol.incidents import Cause, Incident
from safelaunch_agent.runtime import descendants, linux
from safelaunch_agent.runtime import guard_messages as messages
from safelaunch_agent.runtime.site import Site

ExitHandler = Callable[[int | None], None]


class SpawnError(Exception):
    pass


class Guard:
    def __init__(self, site: Site, lifeline_fd: int, post: Callable[[NodeEvent], None]) -> None:
        self._site = site
        self._post = post
        self._exit_handlers: dict[int, ExitHandler] = {}
        self._spawning: tuple[asyncio.Future[messages.Spawned], ExitHandler] | None = None
        self.childless = asyncio.Event()
        self.childless.set()
        self.alive = True
        self.console_fd = os.dup(1)

        linux.adopt_orphans()  # the guard's, should it be killed
        self._link, theirs = socket.socketpair()
        with theirs:
            self._process = linux.start_helper(
                "safelaunch_agent.runtime.guard_process",
                [theirs.fileno(), self.console_fd, site.spec.keep_descendants, site.folder],
                pass_fds=[theirs.fileno(), self.console_fd, lifeline_fd],
            )
        asyncio.get_running_loop().add_reader(self._link, self._read)

    async def spawn(self, request: messages.Spawn, stdio: list[int], on_exit: ExitHandler) -> int:
        if not self.alive:
            raise SpawnError("the guard is dead")
        reply: asyncio.Future[messages.Spawned] = asyncio.get_running_loop().create_future()
        self._spawning = reply, on_exit
        self.send(request, stdio)
        spawned = await reply
        if spawned.pid is None:
            raise SpawnError(spawned.error)
        return spawned.pid

    def send(self, request: messages.Request, descriptors: list[int] | None = None) -> None:
        with contextlib.suppress(OSError):  # `_read` finds out as well
            messages.send(self._link, request, descriptors or ())

    def descendants(self) -> list[descendants.Process]:
        if self.alive:
            return descendants.below(self._process.pid)
        return descendants.adopted(other_than=self._site.helpers)

    def close(self, clean: bool) -> None:
        """Unless all is `clean`, the guard acts as if the agent had died."""
        if clean:
            self.send(messages.Farewell())
        asyncio.get_running_loop().remove_reader(self._link)
        self._link.close()
        self._process.wait()

    def _read(self) -> None:
        try:
            notice, _ = messages.receive(self._link, messages.Notice)
        except EOFError:
            self._mourn()
            return
        match notice:
            case messages.Spawned():
                self._finish_spawning(notice)
            case messages.Exited(pid, returncode):
                self._exit_handlers.pop(pid)(returncode)
            case messages.Childless():
                self.childless.set()
            case messages.GotSignal(number):
                self._post(Signalled(number, Source.GUARD))

    def _finish_spawning(self, spawned: messages.Spawned) -> None:
        if self._spawning:
            (reply, on_exit), self._spawning = self._spawning, None
            if spawned.pid is not None:
                self._exit_handlers[spawned.pid] = on_exit
                self.childless.clear()
            reply.set_result(spawned)

    def _mourn(self) -> None:
        """Its death has killed the ranks, and left their descendants to us."""
        self.alive = False
        asyncio.get_running_loop().remove_reader(self._link)
        self._process.wait()
        self._post(Fault(Incident(Cause.NODE_BROKEN, self._site.host, "the guard was killed")))
        self._finish_spawning(messages.Spawned(None, "the guard is dead"))
        while self._exit_handlers:
            self._exit_handlers.popitem()[1](None)
