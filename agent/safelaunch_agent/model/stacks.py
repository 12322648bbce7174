"""Python stacks: their form on the wire, how equal ones fold, and how they read."""

import enum
from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec import Struct

from safelaunch_agent.model.ddp_state import DdpState
from safelaunch_agent.model.patterns import lazy
from safelaunch_agent.model.wording import numbered

DEEPEST_STACK, OUTERMOST_KEPT = 50, 15
LOADERS_WORKER = "loader's worker"

_INSTALLED = lazy(
    r"/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/|^<frozen |/launcher/safelaunch/"
)
_PYTHON = lazy(r"/python3\.\d+t?/(?!site-|dist-)|^<frozen ")
_TORCH_OR_PYTHON = lazy(f"-packages/torch/|{_PYTHON.pattern}")

AnyFrame = TypeVar("AnyFrame")


class Frame(Struct, frozen=True, gc=False):
    file: str
    line: int
    function: str
    source: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


class Loss(enum.Enum):
    """What an error has ended while the rank lived on."""

    THREAD = "has died of"  # or child
    TASK = "has gone on after"  # its thread has printed the error
    FUTURE = "holds the unread error"


class ThreadStack(Struct, frozen=True):
    name: str
    frames: tuple[Frame, ...]  # the outermost first
    handling: str | None = None  # the exception that the thread is unwinding or handling
    in_child: bool = False  # it is the main thread of a process that the rank has started
    died_of: str = ""  # an exception or a signal; `frames` then shows where
    loss: Loss = Loss.THREAD
    ddp: DdpState | None = None  # for the main thread

    @property
    def title(self) -> str:
        return f"{self.name}, which {self.loss.value} {self.died_of}" if self.died_of else self.name


class Stacks(Struct, frozen=True):
    """All threads of these ranks, the main one first, and then their children and their dead."""

    ranks: tuple[int, ...]
    threads: tuple[ThreadStack, ...]


class Crash(Struct, frozen=True):
    """Where a fatal signal struck. The main thread stands in for one that is not Python's."""

    frames: tuple[Frame, ...]
    in_native_thread: bool


class Folding:
    def __init__(self) -> None:
        self._ranks: dict[tuple[ThreadStack, ...], list[int]] = {}

    def add(self, stacks: Iterable[Stacks]) -> None:
        for each in stacks:
            self._ranks.setdefault(each.threads, []).extend(each.ranks)

    def result(self) -> tuple[Stacks, ...]:
        """The rarest first, since the odd one out is mostly the culprit."""
        folded = (Stacks(tuple(sorted(group)), threads) for threads, group in self._ranks.items())
        return tuple(sorted(folded, key=lambda each: (len(each.ranks), each.ranks)))


def fold(stacks: Iterable[Stacks]) -> tuple[Stacks, ...]:
    folding = Folding()
    folding.add(stacks)
    return folding.result()


def is_installed(file: str) -> bool:
    return bool(_INSTALLED.search(file))


def is_pythons(file: str) -> bool:
    return bool(_PYTHON.search(file))


def shortened(frames: Sequence[AnyFrame]) -> tuple[AnyFrame, ...]:
    """The middle gives way: beneath a trainer and a model, the script's own line is far out."""
    return (*frames[:OUTERMOST_KEPT], *frames[OUTERMOST_KEPT:][OUTERMOST_KEPT - DEEPEST_STACK :])


def users_frames(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """For a program that is itself installed, all but torch's and Python's count as the user's."""
    for foreign in (_INSTALLED, _TORCH_OR_PYTHON):
        if own := tuple(frame for frame in frames if not foreign.search(frame.file)):
            return own
    return tuple(frames)


def stack_of_child(frames: Sequence[Frame], died_of: str = "") -> ThreadStack | None:
    """None unless `multiprocessing` has started it. A fork's stack begins with its parent's."""
    starts = [
        index
        for index, frame in enumerate(frames)
        if frame.function == "_bootstrap" and frame.file.endswith("/multiprocessing/process.py")
    ]
    own = tuple(frames[starts[-1] + 1 :] if starts else frames)
    is_loaders = any(frame.function == "_worker_loop" for frame in own)
    if not (starts or is_loaders):
        return None
    name = LOADERS_WORKER if is_loaders else "child process"
    return ThreadStack(name, shortened(own), in_child=True, died_of=died_of)


def describe_frames(frames: Iterable[Frame], indent: str) -> list[str]:
    """In the form of a traceback, which editors and terminals turn into links."""
    lines = []
    for frame in frames:
        lines.append(f'{indent}File "{frame.file}", line {frame.line}, in {frame.function}')
        if frame.source:
            lines.append(f"{indent}  {frame.source}")
    return lines


def describe_stacks(stacks: Sequence[Stacks], most: int | None = None) -> str:
    """Past `most` kinds it keeps the rarest, and the commonest to compare them with."""
    shown = stacks if most is None or len(stacks) <= most else [*stacks[: most - 1], stacks[-1]]
    lines = []
    for each in shown:
        lines.append(f"  {numbered('rank', each.ranks)}:")
        if not each.threads:
            lines.append("    no stack: stopped by a signal, not yet started, or not Python")
        for thread in each.threads:
            handling = f", handling {thread.handling}" if thread.handling else ""
            lines += [f"    {thread.title}{handling}", *describe_frames(thread.frames, " " * 6)]
    if len(shown) < len(stacks):
        lines.append(f"  and {len(stacks) - len(shown)} other stacks, which --report keeps")
    return "\n".join(lines)
