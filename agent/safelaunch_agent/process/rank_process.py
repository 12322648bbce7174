"""One rank as the kernel sees it: its processes, and how to signal them."""

import asyncio
import contextlib
import os
import shutil
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import psutil

from safelaunch_agent.diagnosis.ranks.pythons import Claim, Pythons
from safelaunch_agent.diagnosis.ranks.work import Usage
from safelaunch_agent.model.messages import LimitWarning
from safelaunch_agent.model.rank_messages import (
    Arrived,
    Beat,
    Destroyed,
    Evidence,
    Finalizing,
    Initialised,
    Initialising,
    RankNews,
    Returned,
    Threads,
)
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.time_use import Burst, CollectiveTimes
from safelaunch_agent.probes import process_tree, procfs, sleeps
from safelaunch_agent.probes.linger import LingerWatch
from safelaunch_agent.process import descendants

STATES = {
    Initialising: "in init",
    Initialised: "running",
    Returned: "returned",
    Arrived: "at the barrier",
    Destroyed: "running",
    Finalizing: "exiting",
}

Answer = TypeVar("Answer")
Caller = tuple[int, int]  # a pid, and the serial of its report


@dataclass
class RankProcess:
    local_rank: int
    rank: int
    stack_file: str
    crash_file: str
    workers_files: tuple[str, str]  # as in `RankConfig`
    pid: int | None = None
    is_python: bool = False  # its command is one, and no wrapper
    uses_nccl: bool = False
    watch: LingerWatch | None = None
    pythons: Pythons = field(init=False)
    wrapped: dict[int, process_tree.Process] = field(default_factory=dict)  # Pythons beneath it
    stopping: list[process_tree.Process] = field(default_factory=list)  # signalled, and waited for
    routes: dict[int, bytes] = field(default_factory=dict)  # by pid
    question: Caller | None = None  # it waits to hear whether to stop
    at_barrier: Caller | None = None
    last_beat: float = float("-inf")
    progress: int = 0  # as of that beat
    progressed_after: float = float("-inf")  # the beat before the last that showed progress
    usage: Usage | None = None
    state: str = "starting"
    step: int | None = None
    last_stack: tuple[Frame, ...] = ()
    stack_answers: list[asyncio.Future[Evidence | Threads]] = field(default_factory=list)
    bursts: dict[int, list[asyncio.Future[Burst]]] = field(default_factory=dict)  # by their length
    collective_times: list[asyncio.Future[CollectiveTimes]] = field(default_factory=list)
    signal_received: int | None = None
    last_warning: LimitWarning | None = None
    exited: bool = False

    def __post_init__(self) -> None:
        self.pythons = Pythons(self.local_rank)

    @property
    def speaker_pid(self) -> int | None:
        """None also for a Python in a container, whose pid means nothing here."""
        speaker = self.pythons.speaker
        return speaker.pid if speaker and speaker.pid in (self.pid, *self.wrapped) else None

    @property
    def pids(self) -> list[int]:
        return list({self.pid, self.speaker_pid or self.pid}) if self.pid else []

    @property
    def script_pid(self) -> int | None:
        """The top of the processes whose work counts. A busy monitor's must not hide a hang."""
        speaker = self.pythons.speaker
        is_script = speaker is not None and speaker.claim >= Claim.ACTS_AS_SCRIPT
        return (self.speaker_pid if is_script else None) or self.pid

    @property
    def own_threads(self) -> tuple[int, ...]:
        beats = (each.beat for each in list(self.pythons.alive.values()))
        return tuple(thread for beat in beats if beat for thread in beat.own_threads)

    @property
    def _outermost(self) -> list[process_tree.Process]:
        """A Python beneath another gets its signals from that one, as under torchrun."""
        nested = {pid for pid, python in self.pythons.alive.items() if python.nested}
        return [process for pid, process in self.wrapped.items() if pid not in nested]

    def hear(self, report: RankNews) -> None:
        """Keeps what `safelaunch-ctl` shows, and wakes those who wait for an answer."""
        match report:
            case Beat():
                self.step, self.last_stack = report.step, report.stack
                if self.state == "starting":
                    self.state = "running"
            case Evidence(with_stacks=True) | Threads():
                _answer(self.stack_answers, report)
            case Burst():
                _answer(self.bursts.pop(report.milliseconds, []), report)
            case CollectiveTimes():
                _answer(self.collective_times, report)
            case _:
                self.state = STATES.get(type(report), self.state)

    def notify(self, number: int, only_if_caught: bool) -> None:
        with contextlib.suppress(psutil.Error):
            for script in self._scripts():
                if not only_if_caught or procfs.catches(script.pid, number):
                    script.send_signal(number)

    def warn(self, warning: LimitWarning) -> bool:
        """Whether it has been sent that now. It is not, if it would die of it."""
        with contextlib.suppress(psutil.Error):
            for script in self._scripts() if warning != self.last_warning else ():
                if _listens_for(script.pid, warning.signal):
                    script.send_signal(warning.signal)
                    self.last_warning = warning
                    return True
        return False

    def has_handler(self, number: int) -> bool:
        with contextlib.suppress(psutil.Error):
            return any(_listens_for(script.pid, number) for script in self._scripts())
        return False

    def can_heed(self, number: int) -> bool:
        """By a handler, or through `stop_requested()`. Otherwise the signal would only kill it."""
        asks = self.pythons.asker is not None and number in (signal.SIGTERM, signal.SIGUSR1)
        return asks or self.has_handler(number)

    def _scripts(self) -> list[process_tree.Process]:
        """The script may run beneath a wrapper, which a signal for it would kill."""
        if not self.pid or self.exited:
            return []
        scripts = list(filter(process_tree.is_alive, self._outermost))
        scripts = [each for each in scripts if each.pid == self.script_pid] or scripts
        return scripts or [process_tree.Process(self.pid)]

    def stop(self, number: int) -> None:
        """To the rank's process group, as in torchrun, less those whose death would do harm."""
        self.signal_received = number
        if self.pid is None or self.exited:
            return
        spared = [process_tree.is_cleaner]
        if number != signal.SIGKILL:  # a rank raises when a worker dies, even amid a checkpoint
            spared.append(process_tree.is_loader_worker)
        chosen = [
            each
            for each in process_tree.in_group(self.pid)
            if each.pid == self.pid or not any(test(each) for test in spared)
        ]
        chosen.sort(key=lambda process: process.pid != self.pid)
        chosen = list(dict.fromkeys([*chosen, *self._outermost]))
        self.stopping = [each for each in chosen if each.pid in self.wrapped or not self.is_python]
        descendants.send_signal(chosen, number)


def new_ranks(count: int, first_rank: int, files: Path) -> list[RankProcess]:
    """`files` is the folder for their stacks, which the last attempt may have used."""
    shutil.rmtree(files, ignore_errors=True)
    with contextlib.suppress(OSError):  # a full disk costs only the stacks
        files.mkdir()
        for i in range(count):
            os.mkfifo(f"{files}/requests-{i}", 0o600)
    return [
        RankProcess(
            i,
            first_rank + i,
            f"{files}/live-{i}",
            f"{files}/crash-{i}",
            (f"{files}/requests-{i}", f"{files}/samples-{i}"),
        )
        for i in range(count)
    ]


def _listens_for(pid: int, number: int) -> bool:
    """With a handler; or with `sigwait()` or a signalfd, for which no thread may take it."""
    threads = procfs.numbered_entries(pid, "task")
    deaf = (procfs.blocks(pid, e, number) or sleeps.waits_for_signal(pid, e) for e in threads)
    return procfs.catches(pid, number) or (bool(threads) and all(deaf))


def _answer(questions: list[asyncio.Future[Answer]], answer: Answer) -> None:
    for question in questions:
        if not question.done():
            question.set_result(answer)
    questions.clear()
