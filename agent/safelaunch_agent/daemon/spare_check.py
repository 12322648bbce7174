"""Checks that a spare could take ranks: its GPUs, and that it sees the script."""

import asyncio
import os
from collections.abc import Callable

from safelaunch_agent.daemon.gpu_checks import GpuChecks
from safelaunch_agent.model.events import Fault
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.model.notices import Sayer
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import in_thread, spawn


class SpareCheck:
    def __init__(self, spec: JobSpec, say: Sayer, post: Callable[[Fault], None]) -> None:
        self._spec = spec
        self._say = say
        self._post = post
        self._task: asyncio.Task[None] | None = None

    def begin(self) -> None:
        if self._task is None or self._task.done():
            self._task = spawn(self._check())

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _check(self) -> None:
        spec = self._spec
        gpus = GpuChecks(spec, lambda: {rank: [] for rank in range(spec.ranks)}, self._say)
        try:
            problems = await gpus.find_unfit()
        finally:
            await gpus.conclude()
        script = spec.command.script
        if script and not await in_thread(os.path.exists, script):
            problems.append(f"{script} does not exist there")
        if problems:
            self._post(Fault(Incident(Cause.NODE_BROKEN, HOST, problems[0])))
