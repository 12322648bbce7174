"""An agent's errands under `--recover`: it may host the store, and is checked as a spare."""

import asyncio
import os
from collections.abc import Callable

from safelaunch_agent.daemon.batch_host_watch import BatchHostWatch
from safelaunch_agent.daemon.gpu_checks import GpuChecks
from safelaunch_agent.model import instructions
from safelaunch_agent.model.events import Fault, NodeEvent, Signalled
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.net import ip
from safelaunch_agent.output.console import Console
from safelaunch_agent.process.guard import Guard
from safelaunch_agent.process.store import Store
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import in_thread, spawn


class RecoveryNode:
    def __init__(
        self,
        spec: JobSpec,
        guard: Guard,
        console: Console,
        post: Callable[[NodeEvent], None],
        stop: asyncio.Future[Signalled],
    ) -> None:
        self._spec = spec
        self.batch_host = BatchHostWatch(spec, console.say, stop)
        self._say = console.say
        self._post = post
        self._listener = ip.listen(0)
        self.store_port = ip.port_of(self._listener)
        self._store = Store(guard, self._listener, spec.timeouts, console, post)
        self._checking: asyncio.Task[None] | None = None

    def perform(self, instruction: instructions.RecoveryInstruction) -> None:
        match instruction:
            case instructions.OpenStore():
                self._store.open()
            case instructions.CloseStore() | instructions.KillStore():
                self._store.close()
            case instructions.CheckSpare() if self._checking is None or self._checking.done():
                self._checking = spawn(self._check())

    def cancel_check(self) -> None:
        """The spare has been given ranks, and would take those for strangers on its GPUs."""
        if self._checking:
            self._checking.cancel()

    def close(self) -> None:
        self.cancel_check()
        self._listener.close()

    async def _check(self) -> None:
        gpus = GpuChecks(
            self._spec, lambda: {rank: [] for rank in range(self._spec.ranks)}, self._say
        )
        try:
            problems = await gpus.find_unfit()
        finally:
            await gpus.conclude()
        script = self._spec.command.script
        if script and not await in_thread(os.path.exists, script):
            problems.append(f"{script} does not exist there")
        if problems:
            self._post(Fault(Incident(Cause.NODE_BROKEN, HOST, problems[0])))
