"""Works out what keeps a finished rank alive, and whether that can ever change."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch_agent.model.messages import Hold
from safelaunch_agent.model.rank_messages import ThreadView
from safelaunch_agent.model.stacks import Frame, describe_frames


class Sleep(enum.Enum):
    """What a thread is doing, by its system call."""

    LOCK = "blocked with no timeout"
    PROCESS = "waiting for a pipe or a child with no timeout"
    TIMED = "sleeping or polling"  # or anything else that may end by itself


@dataclass(frozen=True)
class HoldingThread:
    view: ThreadView
    wait: Sleep


@dataclass(frozen=True)
class ChildProcess:
    pid: int
    command: str
    wait: Sleep
    frames: tuple[Frame, ...] = ()


@dataclass(frozen=True)
class Holders:
    threads: Sequence[HoldingThread]
    children: Sequence[ChildProcess]

    @property
    def holding_threads(self) -> list[HoldingThread]:
        return [thread for thread in self.threads if thread.view.holds_exit]

    @property
    def holding_children(self) -> Sequence[ChildProcess]:
        """A loader's workers poll for ever, but hold nothing while no thread waits for them."""
        awaited = any(thread.wait is Sleep.PROCESS for thread in self.holding_threads)
        return self.children if awaited else ()

    @property
    def hold(self) -> Hold:
        waits = [thread.wait for thread in self.holding_threads if not thread.view.in_destroy]
        waits += [child.wait for child in self.holding_children]
        return Hold.POLLING if Sleep.TIMED in waits else Hold.BLOCKED

    @property
    def inert(self) -> bool:
        """Every thread waits for another, and there is no other that could wake it."""
        return not self.children and all(
            thread.wait is Sleep.LOCK and thread.view.in_python_lock for thread in self.threads
        )

    def describe(self) -> str:
        parts = []
        for thread in self.holding_threads:
            doing = "in destroy_process_group()" if thread.view.in_destroy else thread.wait.value
            parts += [f"  thread {thread.view.stack.name!r}, {doing}"]
            parts += describe_frames(thread.view.stack.frames, " " * 4) or ["    in native code"]
        for child in self.holding_children:
            parts += [f"  child {child.pid} ({child.command}), {child.wait.value}"]
            parts += describe_frames(child.frames, " " * 4)
        return "\n".join(parts)
