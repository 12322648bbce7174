"""When a node looks for what has run out: at once, since a rank's end frees what it has used up."""

import asyncio
import contextlib
import os
import re

from msgspec.structs import replace

from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.rank_messages import ScriptError
from safelaunch_agent.model.shortages import SHARED_MEMORY, Resource, Shortage
from safelaunch_agent.model.timeouts import LAST_MOMENT
from safelaunch_agent.probes import shortages
from safelaunch_agent.probes.cgroup import ProcessWatch
from safelaunch_agent.process.rank_process import RankProcess
from safelaunch_agent.system.tasks import in_thread, spawn, within

MOST_FILES = 4
IN_SHARED_MEMORY = re.compile(r"shared memory|\bshm\b|</torch_")


class ShortageWatch:
    def __init__(self, checkpoint_dir: str | None) -> None:
        temporary = os.environ.get("TMPDIR") or "/tmp"
        self._folders = [each for each in (checkpoint_dir, os.curdir, temporary) if each]
        self._folders.append(SHARED_MEMORY)
        self._cgroup = ProcessWatch()
        self._looks: dict[int, asyncio.Task[list[Shortage]]] = {}  # by rank

    def note_failure(self, rank: RankProcess, error: ScriptError) -> None:
        """Or a hang. A rank's first is the one that counts, and a victim's does not."""
        if rank.rank in self._looks or error.kind is not Cause.RANK_FAILED:
            return
        pid = None if rank.exited else rank.script_pid
        found = shortages.of_processes(pid, error.errno) if pid else []
        if limit := self._cgroup.limit_reached():
            found.append(Shortage(Resource.CGROUPS_PROCESSES, limit))
        largest_file = shortages.file_size_limit(pid or os.getpid())
        self._looks[rank.rank] = spawn(self._add_file_systems(found, error, largest_file))

    async def conclude(self) -> tuple[Shortage, ...]:
        looks = {rank: await asyncio.shield(look) for rank, look in self._looks.items()}
        return tuple(replace(each, rank=rank) for rank, found in looks.items() for each in found)

    async def _add_file_systems(
        self, found: list[Shortage], error: ScriptError, largest_file: int | None
    ) -> list[Shortage]:
        files = list(error.paths.saving) if error.paths else []
        if error.errno and IN_SHARED_MEMORY.search(error.text):
            files = [SHARED_MEMORY]
        elif error.errno and error.paths:
            files = [*error.paths.named, *files]
        arguments = files[:MOST_FILES], self._folders, error.errno, largest_file
        with contextlib.suppress(TimeoutError):
            found += await within(LAST_MOMENT, in_thread(shortages.of_file_systems, *arguments))
        return found
