"""The agent's handle on its guard."""

import asyncio
import functools
import os
import select
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

from safelaunch_agent.model.events import Fault, NodeEvent, Signalled, Source
from safelaunch_agent.model.incidents import EXIT_BAD_INPUT, Cause, Incident
from safelaunch_agent.model.notices import Sayer, warning
from safelaunch_agent.model.wording import describe_end
from safelaunch_agent.probes import process_tree
from safelaunch_agent.process import descendants
from safelaunch_agent.process import guard_messages as messages
from safelaunch_agent.process.environment import Preload
from safelaunch_agent.system import helpers, linux
from safelaunch_agent.system.helpers import Helper
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import reminding, spawn

USUAL_IMPORT = 20.0

ExitHandler = Callable[[int | None], None]


class SpawnError(Exception):
    pass


class Guard:
    def __init__(
        self,
        folders: Sequence[Path],
        keeps_descendants: bool,
        preload: Preload | None,
        say: Sayer,
        post: Callable[[NodeEvent], None],
    ) -> None:
        """When it ends, it removes the agent's private folder, which is one of `folders`."""
        self.keeps_descendants = keeps_descendants
        self.forks = preload is not None
        self._post = post
        self._warn = functools.cache(say)  # once for each reason, and not for each rank
        self._exit_handlers: dict[int, ExitHandler] = {}
        self._spawning: deque[tuple[asyncio.Future[messages.Spawned], ExitHandler | None]] = deque()
        self.childless = asyncio.Event()
        self.childless.set()
        self.alive = True
        self.loaded = asyncio.Event()  # or dead
        self._death_explained = False
        self._renewal: messages.StillHere | None = None  # the latest
        self.console_fd = os.dup(1)
        self.lifeline, held_end = os.pipe()  # it reads as ended once agent and guard are dead

        linux.adopt_orphans()  # the guard's, should it be killed
        modules, descriptors = preload.modules if preload else (), (self.console_fd, held_end)
        plain = helpers.python_command("safelaunch_agent.process.guard_process")
        self._helper: Helper[messages.GuardNotice] = Helper(
            preload.argv if preload else plain,
            messages.GuardConfig(
                *descriptors, keeps_descendants, [*map(os.fsencode, folders)], modules
            ),
            messages.GuardNotice,
            descriptors,
            preload.variables if preload else None,
        )
        self.pid = self._helper.pid
        asyncio.get_running_loop().add_reader(self._helper.link.socket, self._read)
        if preload:
            spawn(self._remind_of_loading(modules, say))
        else:
            self.loaded.set()

    async def _remind_of_loading(self, modules: Sequence[str], say: Sayer) -> None:
        text = f"{HOST} waits for --preload to import {', '.join(modules)}"
        with reminding(say, text, USUAL_IMPORT):
            await self.loaded.wait()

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

    def send(self, request: messages.GuardRequest, descriptors: list[int] | None = None) -> None:
        self._helper.link.send(request, descriptors or ())  # if it is dead, `_read` finds out

    def renew_lease(self, renewal: messages.StillHere) -> None:
        """A guard that imports or is stuck reads none, and must not block the agent with them."""
        self._renewal, link = renewal, select.poll()
        link.register(self._helper.link.socket, select.POLLOUT)
        if self.loaded.is_set() and link.poll(0):
            self.send(renewal)

    def descendants(self) -> list[process_tree.Process]:
        if self.alive:
            return process_tree.below(self.pid)
        return descendants.adopted()

    def close(self, clean: bool) -> None:
        """Unless all is `clean`, the guard acts as if the agent had died."""
        if not self.loaded.is_set():  # an import may take minutes
            self._helper.kill()
        if clean:
            self.send(messages.CleanExit())
        asyncio.get_running_loop().remove_reader(self._helper.link.socket)
        self._helper.link.socket.close()
        self._helper.wait()

    def _read(self) -> None:
        try:
            notice = self._helper.link.receive()
        except EOFError:
            self._on_death()
            return
        match notice:
            case messages.Loaded(error):
                self.loaded.set()
                if error:
                    self._refuse(error)
                elif self._renewal:  # before the first rank
                    self.send(self._renewal)
            case messages.NotForked(reason):
                self._warn(warning(f"the ranks on {HOST} start without --preload, since {reason}"))
            case messages.Spawned():
                self._finish_spawning(notice)
            case messages.Exited(pid, returncode):
                self._exit_handlers.pop(pid)(returncode)
            case messages.Childless():
                self.childless.set()
            case messages.LeaseEnded():
                what = "the agent stood still for too long, so its ranks were killed"
                self._post(Fault(Incident(Cause.NODE_LOST, HOST, what)))
            case messages.GotSignal(number):
                self._post(Signalled(number, Source.GUARD))

    def _refuse(self, error: str) -> None:
        self._death_explained = True
        incident = Incident(Cause.BAD_INPUT, HOST, f"--preload: {error}", EXIT_BAD_INPUT)
        self._post(Fault(incident))

    def _finish_spawning(self, spawned: messages.Spawned) -> None:
        reply, on_exit = self._spawning.popleft()
        if spawned.pid is not None and on_exit:
            self._exit_handlers[spawned.pid] = on_exit
            self.childless.clear()
        if not reply.done():
            reply.set_result(spawned)

    def _on_death(self) -> None:
        """Its death has killed the ranks, and left their descendants to us."""
        self.alive = False
        asyncio.get_running_loop().remove_reader(self._helper.link.socket)
        returncode = self._helper.wait()
        if not self.loaded.is_set():
            self._refuse(f"the process that imports the modules {describe_end(returncode)}")
        elif not self._death_explained:
            advice = "look in the node's dmesg for who killed it"
            self._post(
                Fault(Incident(Cause.NODE_BROKEN, HOST, "the guard was killed", advice=advice))
            )
        self.loaded.set()
        while self._spawning:
            self._finish_spawning(messages.Spawned(None, "the guard is dead"))
        while self._exit_handlers:
            self._exit_handlers.popitem()[1](None)
