"""Joins the head to the `safelaunch` that started srun: signals go down, the exit code comes up.

SLURM's own ways were rejected. srun answers SIGTERM by killing its tasks, and where processes are
tracked by descent, any signal that SLURM delivers hits the loaders' workers too.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable

from safelaunch_agent.model.job_spec import Launcher


class LauncherLink:
    def __init__(self) -> None:
        self._writer: asyncio.StreamWriter | None = None

    async def listen(self, launcher: Launcher, on_signal: Callable[[int], None]) -> None:
        """If a firewall is in the way, the launcher falls back on scancel."""
        with contextlib.suppress(OSError):
            reader, self._writer = await asyncio.open_connection(launcher.address, launcher.port)
            self._writer.write(launcher.token.encode())
            while number := await reader.read(1):
                on_signal(number[0])
            if launcher.log_file:
                # SLURM kills the launcher and srun once a batch script has died of SIGTERM, and the
                # step's output goes nowhere from then on. The last line should still be read.
                os.dup2(os.open(launcher.log_file, os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC), 2)

    def send(self, exit_code: int) -> None:
        if self._writer:
            self._writer.write(bytes([exit_code]))

    def close(self) -> None:
        if self._writer:
            self._writer.close()
