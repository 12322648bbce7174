"""One rank as the kernel sees it: its processes, and how to signal them."""

import asyncio
import contextlib
import signal
from dataclasses import dataclass, field
from typing import TypeVar

import psutil

from safelaunch_agent.diagnosis.work import Usage
from safelaunch_agent.protocol.rank_messages import (
    Arrived,
    Beat,
    Destroyed,
    Evidence,
    Finalizing,
    Initialised,
    Initialising,
    Report,
    Returned,
    Sample,
)
from safelaunch_agent.runtime import descendants, procfs
from safelaunch_agent.runtime.linger import LingerWatch

STATES = {
    Initialising: "in init",
    Initialised: "running",
    Returned: "returned",
    Arrived: "at the barrier",
    Destroyed: "running",
    Finalizing: "exiting",
}

Answer = TypeVar("Answer")


@dataclass
class RankProcess:
    local_rank: int
    rank: int
    stack_file: str
    crash_file: str
    pid: int | None = None
    watch: LingerWatch | None = None
    wrapped: set[descendants.Process] = field(default_factory=set)  # Pythons beneath a wrapper
    stopping: list[descendants.Process] = field(default_factory=list)  # likewise, and signalled
    route: bytes | None = None
    question_route: bytes | None = None
    barrier_route: bytes | None = None
    last_beat: float = float("-inf")
    beating_pid: int | None = None
    own_threads: tuple[int, ...] = ()
    usage: Usage | None = None
    state: str = "starting"
    step: int | None = None
    surveys: list[asyncio.Future[Evidence]] = field(default_factory=list)
    samples: list[asyncio.Future[Sample]] = field(default_factory=list)
    signal_received: int | None = None
    exited: bool = False

    @property
    def pids(self) -> list[int]:
        return [self.pid, *(each.pid for each in self.wrapped)] if self.pid else []

    def hear(self, report: Report) -> None:
        """Keeps what `safelaunch-ctl` shows, and wakes those who wait for an answer."""
        match report:
            case Beat():
                self.own_threads, self.step = report.own_threads, report.step
                if self.state == "starting":
                    self.state = "running"
            case Evidence(surveyed=True):
                _answer(self.surveys, report)
            case Sample():
                _answer(self.samples, report)
            case _:
                self.state = STATES.get(type(report), self.state)

    def note_wrapped(self, pid: int) -> None:
        if all(each.pid != pid for each in self.wrapped):
            self.wrapped = set(filter(descendants.is_alive, self.wrapped))
            with contextlib.suppress(psutil.Error):
                self.wrapped.add(descendants.Process(pid))

    def notify(self, number: int, only_if_caught: bool) -> None:
        """To the script, which may run beneath a wrapper that the signal would kill."""
        scripts = list(filter(descendants.is_alive, self.wrapped))
        with contextlib.suppress(psutil.Error):
            if self.pid and not self.exited:
                for script in scripts or [descendants.Process(self.pid)]:
                    if not only_if_caught or procfs.catches(script.pid, number):
                        script.send_signal(number)

    def stop(self, number: int, is_python: bool) -> None:
        """To the rank's process group, as in torchrun, less those whose death would do harm."""
        self.signal_received = number
        if self.pid is None or self.exited:
            return
        spared = [descendants.is_cleaner]
        if number != signal.SIGKILL:  # a rank raises when a worker dies, even amid a checkpoint
            spared.append(descendants.is_loader_worker)
        chosen = [
            each
            for each in descendants.in_group(self.pid)
            if each.pid == self.pid or not any(test(each) for test in spared)
        ]
        chosen.sort(key=lambda process: process.pid != self.pid)
        chosen = list(dict.fromkeys([*chosen, *self.wrapped]))
        self.stopping = list(self.wrapped) if is_python else chosen
        descendants.send_signal(chosen, number)


def _answer(questions: list[asyncio.Future[Answer]], answer: Answer) -> None:
    for question in questions:
        if not question.done():
            question.set_result(answer)
    questions.clear()
