"""Runs `--on-event` or `--before-restart`. An event's text goes to its stdin, and nowhere else."""

import contextlib
import os
import signal
import subprocess

import msgspec

from safelaunch_agent.model.report import JobEvent
from safelaunch_agent.model.wording import describe_end

TIME_LIMIT = 30.0


class EventCommand:
    def __init__(self, command: str, time_limit: float | None = None) -> None:
        self._command = command
        self._time_limit = time_limit or TIME_LIMIT
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, event: JobEvent) -> str:
        """Blocks. Returns what went wrong, if anything."""
        try:
            self._process = process = subprocess.Popen(
                self._command, shell=True, stdin=subprocess.PIPE, start_new_session=True
            )
        except OSError as error:
            return f"could not be started: {error.strerror}"
        try:
            process.communicate(msgspec.json.encode(event) + b"\n", self._time_limit)
        except subprocess.TimeoutExpired:
            self.kill()
            return f"was killed after {self._time_limit:g} s"
        return describe_end(process.returncode) if process.returncode else ""

    def kill(self) -> None:
        if (process := self._process) and process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
