"""Reads the tracebacks at the end of a rank's stderr, for exceptions that never reach its top.

A thread's or a child's does not, nor one whose hook prints it and calls `os._exit`. More hooks in
the rank were rejected: these are just the scripts that install hooks of their own.
"""

import re
from dataclasses import dataclass, field

from safelaunch_agent.model import error_kinds, gpu_faults
from safelaunch_agent.model.error_kinds import kind_of_error
from safelaunch_agent.model.rank_messages import ScriptError
from safelaunch_agent.model.stacks import Frame, Loss, ThreadStack, shortened, stack_of_child
from safelaunch_agent.model.wording import describe_end, printable

LONGEST_TEXT = 300
MOST_DEAD = 3
MOST_LINES_AFTER = 15  # the rest of a long message, and a hook's farewell
# The longest silence between a traceback and an end that it explains. A hook may flush its logs
# first, but a signal may come from anywhere.
SILENCE_BEFORE_EXIT, SILENCE_BEFORE_SIGNAL = 30.0, 1.0
AT_ONCE = 0.3

_DECORATION = re.compile(r"\x1b\[[\d;]*m|^\[rank\d+\]: ?", re.MULTILINE)
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}), in (.*)')
_CHAINS_START = re.compile(
    r"(?<!exception occurred:\n\n)(?<!following exception:\n\n)(?<!Original )"
    r"(?:\+ Exception Group |(?<!Group )(?<!\| ))Traceback \(most recent call last\):$",
    re.MULTILINE,
)
_HELPER = re.compile(r'/(threading|multiprocessing/process)\.py", line \d+, in _bootstrap')
_TASK_RUNNER = re.compile(r"/(multiprocessing/queues|concurrent/futures/\w+|asyncio/events)\.py$")
_THREAD = re.compile(r"Exception in thread (.*):$")


@dataclass
class Traceback:
    thread: str  # the last that Python has named
    frames: list[Frame] = field(default_factory=list)
    after: list[str] = field(default_factory=list)  # the exception's line, and all up to the next

    @property
    def text(self) -> str:
        return _quote(self.after[0])


def find_last_error(stderr: str, silence: float, returncode: int) -> ScriptError | None:
    """The exception that a rank printed just before it ended."""
    last = next(reversed(_read(stderr)), None)
    longest = SILENCE_BEFORE_EXIT if returncode > 0 else SILENCE_BEFORE_SIGNAL
    if last is None or len(last.after) > MOST_LINES_AFTER or silence > longest:
        return None
    message = "\n".join(last.after)
    gpus_words = _quote(gpu_faults.telling_line(message))
    details = [gpus_words] if gpus_words not in last.text else []
    doubt = f", {silence:.1f} s later; it may have handled it" if silence > AT_ONCE else ""
    details.append(f"it printed that exception last, and then {describe_end(returncode)}{doubt}")
    frames = shortened(last.frames)
    chain = _CHAINS_START.split(_DECORATION.sub("", stderr))[-1]
    return ScriptError(
        last.text,
        kind_of_error(message),
        frames,
        tuple(details),
        gpu_fault=gpu_faults.in_exception(message, frames),
        from_outside=error_kinds.any_from_outside(chain),
        exception=last.text.partition(":")[0].rpartition(".")[2],
    )


def find_the_dead(stderr: str, last_is_recent: bool = False) -> tuple[ThreadStack, ...]:
    """The threads, children and tasks that an exception has ended.

    A script may print an error that it has dealt with, so its own counts only if `last_is_recent`:
    no progress has followed. But a loader's dropped batch is missed only some steps later.
    """
    dead, printed = [], _read(stderr)
    for each in printed:
        if child := stack_of_child(each.frames, each.text):
            dead.append(child)
        elif each.frames[0].file.endswith("/threading.py"):
            dead.append(ThreadStack(each.thread, shortened(each.frames[1:]), died_of=each.text))
        elif _TASK_RUNNER.search(each.frames[0].file) or (last_is_recent and each is printed[-1]):
            frames = shortened(each.frames)
            dead.append(ThreadStack("a thread", frames, died_of=each.text, loss=Loss.TASK))
    return tuple(dict.fromkeys(dead))[-MOST_DEAD:]


def find_last_printed(stderr: str) -> str:
    return "".join(each.text for each in _read(stderr)[-1:])


def has_lost_helper_to_outside(stderr: str) -> bool:
    """Whether an error from outside has ended a thread or a child, which the rank then missed."""
    chains = _CHAINS_START.split(_DECORATION.sub("", stderr))
    return any(error_kinds.any_from_outside(each) for each in chains if _HELPER.search(each))


def _read(stderr: str) -> list[Traceback]:
    found: list[Traceback] = []
    thread = "of unknown name"
    for line in _DECORATION.sub("", stderr).splitlines():
        last = found[-1] if found else None
        if line.endswith("Traceback (most recent call last):"):
            found.append(Traceback(thread))
        elif named := _THREAD.search(line):
            thread = _quote(named[1])
        elif last is None or not line.strip():
            continue
        elif last.after or not line.startswith(" "):
            last.after.append(line)
        elif frame := _FRAME.fullmatch(line):
            last.frames.append(Frame(_quote(frame[1]), int(frame[2]), _quote(frame[3])))
        elif last.frames and not (inner := last.frames[-1]).source:
            last.frames[-1] = Frame(inner.file, inner.line, inner.function, _quote(line))
    return [each for each in found if each.frames and each.after]


def _quote(text: str) -> str:
    return printable(text.strip()[:LONGEST_TEXT])
