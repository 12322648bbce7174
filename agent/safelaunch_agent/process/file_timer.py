"""Serves torch's `FileTimerClient`, with which a script sets deadlines for its own processes."""

import asyncio
import contextlib
import os
import stat
import time
from collections.abc import Callable

import msgspec

from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import Sayer
from safelaunch_agent.probes import process_tree
from safelaunch_agent.process import descendants

READ_SIZE = 65536


class TimerRequest(msgspec.Struct):
    pid: int
    scope_id: str | None
    expiration_time: float  # by the wall clock; a negative one releases the timer
    signal: int = 0


class FileTimer:
    def __init__(
        self,
        path: str,
        job_processes: Callable[[], list[process_tree.Process]],
        say: Sayer,
    ) -> None:
        self.path = path
        self._job_processes = job_processes
        self._say = say
        self._timers: dict[tuple[int, str | None], asyncio.TimerHandle] = {}
        self._unfinished = b""
        try:
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISFIFO(os.stat(path).st_mode):
                    os.remove(path)
            os.mkfifo(path, 0o600)
        except OSError as error:
            text = f"cannot make {path}: {error.strerror}; check TORCHELASTIC_TIMER_FILE"
            raise LaunchError(text) from None
        # Open for writing too, or each client that leaves would make it read as ended.
        self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_CLOEXEC)
        asyncio.get_running_loop().add_reader(self._pipe, self._read)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pipe)
        os.close(self._pipe)
        with contextlib.suppress(OSError):
            os.remove(self.path)

    def _read(self) -> None:
        *lines, rest = (self._unfinished + os.read(self._pipe, READ_SIZE)).split(b"\n")
        self._unfinished = rest[-READ_SIZE:]
        for line in lines:
            with contextlib.suppress(msgspec.DecodeError):
                self._set(msgspec.json.decode(line, type=TimerRequest))

    def _set(self, request: TimerRequest) -> None:
        key = request.pid, request.scope_id
        if earlier := self._timers.pop(key, None):
            earlier.cancel()
        if request.expiration_time >= 0 and request.signal > 0:
            delay = request.expiration_time - time.time()
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self._expire, request)

    def _expire(self, request: TimerRequest) -> None:
        del self._timers[request.pid, request.scope_id]
        if owners := [each for each in self._job_processes() if each.pid == request.pid]:
            self._say(f"the timer {request.scope_id!r} of process {request.pid} has expired")
            descendants.send_signal(owners, request.signal)
