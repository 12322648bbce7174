"""The head's errands after an attempt: its checkpoints, and `--before-restart`."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from safelaunch_agent.model.checkpoints import CheckpointsSeen
from safelaunch_agent.model.events import RestartPrepared
from safelaunch_agent.model.instructions import PrepareRestart
from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.model.notices import Sayer, warning
from safelaunch_agent.model.report import JobEvent
from safelaunch_agent.model.timeouts import IDLE_POLL
from safelaunch_agent.model.wording import printable
from safelaunch_agent.output.event_command import EventCommand
from safelaunch_agent.probes import checkpoints
from safelaunch_agent.system.tasks import in_thread, reminding, spawn, within

# In a large working directory. The first is for a job whose future depends on what is found.
LONG_SEARCH, SHORT_SEARCH = 0.5, 0.1
TIME_BEFORE_RESTART = 300.0


class BetweenAttempts:
    def __init__(
        self,
        spec: JobSpec,
        stamp: Callable[[JobEvent], JobEvent],
        post: Callable[[CheckpointsSeen | RestartPrepared], None],
        say: Sayer,
    ) -> None:
        self._stamp = stamp
        self._post = post
        self._say = say
        named, job = spec.checkpoint_dir, spec.slurm_job
        places = [named] if named else checkpoints.places(spec.command.arguments[1:])
        is_elastic = spec.rendezvous.is_elastic
        self._checkpoints = checkpoints.Checkpoints(places, bool(named), time.time_ns(), is_elastic)
        is_at_stake = named or spec.recovery or (job and job.max_requeues is not None)
        self._search = LONG_SEARCH if is_at_stake else SHORT_SEARCH
        self._looking = asyncio.Lock()
        command = spec.before_restart
        self._command = EventCommand(command, TIME_BEFORE_RESTART) if command else None
        self._preparing: asyncio.Task[None] | None = None

    def look_for_checkpoints(self) -> None:
        spawn(self._look())

    def prepare(self, restart: PrepareRestart) -> None:
        self._preparing = spawn(self._prepare(restart))

    def close(self) -> None:
        if self._preparing:
            self._preparing.cancel()
        if self._command:
            self._command.kill()

    async def _look(self) -> None:
        async with self._looking:  # so that the answers come in order
            seen = CheckpointsSeen(is_partial=True)
            with contextlib.suppress(TimeoutError):  # the file system hangs
                search = in_thread(self._checkpoints.look, self._search)
                seen = await within(2 * self._search + IDLE_POLL, search)
            self._post(seen)

    async def _prepare(self, restart: PrepareRestart) -> None:
        for path in restart.set_aside:
            try:
                with reminding(self._say, printable(f"waiting for the disk, to move {path}")):
                    moved = await in_thread(checkpoints.set_aside, path)
                self._say(printable(f"moved the incomplete checkpoint {path} to {moved}"))
            except OSError as error:
                self._say(warning(printable(f"cannot move {path}: {error.strerror}")))
        if self._command:
            with reminding(self._say, "waiting for --before-restart"):
                trouble = await in_thread(self._command.run, self._stamp(restart.failure))
            if trouble:
                self._say(warning(f"--before-restart {trouble}; the job goes on"))
        self._post(RestartPrepared())
