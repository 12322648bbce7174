"""The agent's handle on its guard."""

import asyncio
import contextlib
import os
import socket
import subprocess
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from safelaunch_agent import bootstrap_variables
from safelaunch_agent.protocol.events import Fault, NodeEvent, Signalled, Source
from safelaunch_agent.protocol.incidents import EXIT_BAD_INPUT, Cause, Incident
from safelaunch_agent.protocol.reminder import Reminder
from safelaunch_agent.protocol.wording import describe_end
from safelaunch_agent.runtime import descendants, environment, linux
from safelaunch_agent.runtime import guard_messages as messages
from safelaunch_agent.runtime.site import Site
from safelaunch_agent.runtime.tasks import spawn, wait_at_most

USUAL_IMPORT = 20.0

ExitHandler = Callable[[int | None], None]


class SpawnError(Exception):
    pass


class Guard:
    def __init__(self, site: Site, post: Callable[[NodeEvent], None]) -> None:
        self._site = site
        self._post = post
        self._exit_handlers: dict[int, ExitHandler] = {}
        self._spawning: deque[tuple[asyncio.Future[messages.Spawned], ExitHandler | None]] = deque()
        self.childless = asyncio.Event()
        self.childless.set()
        self.alive = True
        self.loaded = asyncio.Event()  # or dead
        self._death_explained = False
        self.console_fd = os.dup(1)
        self.lifeline, held_end = os.pipe()  # it reads as ended once agent and guard are dead

        linux.adopt_orphans()  # the guard's, should it be killed
        self._link, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), self.console_fd, held_end
            spec, folder = site.spec, os.fsencode(site.folder)
            config = messages.GuardConfig(*descriptors, spec.keep_descendants, folder, spec.preload)
            self._process = self._start(msgspec.json.encode(config).decode(), descriptors)
        asyncio.get_running_loop().add_reader(self._link, self._read)
        if spec.preload:
            spawn(self._remind_of_loading())
        else:
            self.loaded.set()

    @property
    def pid(self) -> int:
        return self._process.pid

    async def _remind_of_loading(self) -> None:
        site = self._site
        reminder = Reminder(site.clock() + USUAL_IMPORT)
        while not await wait_at_most(self.loaded, 0.5):
            if reminder.due(site.clock()):
                modules = ", ".join(site.spec.preload)
                site.console.say(f"{site.host} waits for --preload to import {modules}")

    def _start(self, config: str, descriptors: tuple[int, ...]) -> subprocess.Popen[Any]:
        spec = self._site.spec
        if not spec.preload:
            return linux.start_helper(
                "safelaunch_agent.runtime.guard_process", [config], pass_fds=descriptors
            )
        variables = {
            **os.environ,
            **environment.shared_variables(spec),
            **bootstrap_variables.path(os.environ.get("PYTHONPATH")),
        }
        variables[messages.PRELOAD_VARIABLE] = config
        return linux.start_shielded(
            environment.argv(spec.command, 0), env=variables, pass_fds=descriptors
        )

    async def spawn(
        self,
        request: messages.Spawn | messages.ForkStore,
        descriptors: list[int],
        on_exit: ExitHandler | None,
    ) -> int:
        """Without `on_exit`, the new process is the agent's own child."""
        if not self.alive:
            raise SpawnError("the guard is dead")
        reply: asyncio.Future[messages.Spawned] = asyncio.get_running_loop().create_future()
        self._spawning.append((reply, on_exit))
        self.send(request, descriptors)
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
        if not self.loaded.is_set():  # an import may take minutes
            self._process.kill()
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
            case messages.Loaded(error):
                self.loaded.set()
                if error:
                    self._refuse(error)
            case messages.Spawned():
                self._finish_spawning(notice)
            case messages.Exited(pid, returncode):
                self._exit_handlers.pop(pid)(returncode)
            case messages.Childless():
                self.childless.set()
            case messages.GotSignal(number):
                self._post(Signalled(number, Source.GUARD))

    def _refuse(self, error: str) -> None:
        self._death_explained = True
        incident = Incident(Cause.BAD_INPUT, self._site.host, f"--preload: {error}", EXIT_BAD_INPUT)
        self._post(Fault(incident))

    def _finish_spawning(self, spawned: messages.Spawned) -> None:
        reply, on_exit = self._spawning.popleft()
        if spawned.pid is not None and on_exit:
            self._exit_handlers[spawned.pid] = on_exit
            self.childless.clear()
        if not reply.done():
            reply.set_result(spawned)

    def _mourn(self) -> None:
        """Its death has killed the ranks, and left their descendants to us."""
        self.alive = False
        asyncio.get_running_loop().remove_reader(self._link)
        returncode = self._process.wait()
        if not self.loaded.is_set():
            self._refuse(f"the process that imports the modules {describe_end(returncode)}")
        elif not self._death_explained:
            self._post(Fault(Incident(Cause.NODE_BROKEN, self._site.host, "the guard was killed")))
        self.loaded.set()
        while self._spawning:
            self._finish_spawning(messages.Spawned(None, "the guard is dead"))
        while self._exit_handlers:
            self._exit_handlers.popitem()[1](None)
