"""When a node is checked: before a preflight, at the first sign of a failure, and as a spare."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from safelaunch_agent.diagnosis.failures import gpu_health
from safelaunch_agent.model.events import Fault
from safelaunch_agent.model.gpu_faults import EXCLUDE
from safelaunch_agent.model.gpus import Gpu, GpuLoad
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.model.notices import Sayer
from safelaunch_agent.probes import gpu_runtime
from safelaunch_agent.probes.gpu_watch import GpuWatch
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import in_thread, reminding, spawn, within

# Without persistence mode, NVML takes seconds to start for each GPU.
CHECK_PATIENCE, CHECK_LIMIT = 10.0, 60.0
FAILURE_PATIENCE, FAILURE_LIMIT = 2.0, 3.0


class GpuChecks:
    def __init__(
        self, spec: JobSpec, pids: Callable[[], Mapping[int, list[int]]], say: Sayer
    ) -> None:
        """`pids` gives each rank's processes."""
        self._say = say
        self._pids = pids
        self._shared = gpu_runtime.visibility({**os.environ, **spec.environment}).mended()
        self._own = [gpu_runtime.visibility({**os.environ, **each}) for each in spec.devices or ()]
        self._watch = GpuWatch()
        self._at_failure: asyncio.Task[list[Gpu]] | None = None

    async def find_unfit(self) -> list[str]:
        try:
            with reminding(self._say, f"{HOST} waits for its GPUs' driver to answer"):
                gpus = await within(CHECK_LIMIT, self._look(CHECK_PATIENCE, self._pids()))
        except TimeoutError:
            return [f"the GPUs' driver has not answered in {CHECK_LIMIT:g} s; {EXCLUDE}"]
        return list(gpu_health.find_unfit(gpus))

    def note_failure(self) -> None:
        """Now: once the ranks are ended, no GPU is throttled, and ending them brings Xids."""
        self._at_failure = self._at_failure or spawn(self._look_briefly(self._pids()))

    async def look(self) -> list[Gpu]:
        return await self._look_briefly(self._pids())

    async def conclude(self) -> tuple[Gpu, ...]:
        gpus = await asyncio.shield(self._at_failure) if self._at_failure else []
        await self._watch.close()
        return tuple(replace(gpu, uuid="", users=(), load=GpuLoad()) for gpu in gpus)

    async def _look_briefly(self, pids: Mapping[int, list[int]]) -> list[Gpu]:
        with contextlib.suppress(TimeoutError):
            return await within(FAILURE_LIMIT, self._look(FAILURE_PATIENCE, pids))
        return []

    async def _look(self, patience: float, pids: Mapping[int, list[int]]) -> list[Gpu]:
        gpus = await self._watch.look(patience)
        return gpu_health.assign(gpus, self._shared, self._own, pids)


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
