"""Reads the stacks that faulthandler and py-spy print."""

import re

import msgspec

from safelaunch_agent.model.stacks import (
    DEEPEST_STACK,
    Crash,
    Frame,
    ThreadStack,
    shortened,
    stack_of_child,
)
from safelaunch_agent.model.wording import printable

_THREAD = re.compile(r"^(Current thread|Thread|Stack) .*:$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_OURS = "/safelaunch_agent/"
_FATAL = "Fatal Python error: "
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Aborted": "SIGABRT",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
}


def read_faulthandler(text: str) -> tuple[ThreadStack, ...]:
    """The main thread first, and without our own. faulthandler gives no names."""
    stacks = [frames for _, frames in _split(text) if frames]
    scripts = [frames for frames in reversed(stacks) if _OURS not in frames[0].file]
    return tuple(
        ThreadStack("another thread" if index else "MainThread", _visible(frames))
        for index, frames in enumerate(scripts)
    )


def read_child(text: str) -> ThreadStack | None:
    """The main thread of a fork, or of a loader's worker."""
    stacks = [frames for _, frames in _split(text) if frames]
    if not stacks:
        return None
    forked = ThreadStack("child process", _visible(stacks[-1]), in_child=True)
    return stack_of_child(_without_ours(stacks[-1])) or forked


def read_crashed_children(text: str) -> list[ThreadStack]:
    """They write to their rank's file."""
    children = []
    for record in text.split(_FATAL)[1:]:
        why = record.partition("\n")[0]
        for _, frames in _split(record):
            if child := stack_of_child(_without_ours(frames), _SIGNALS.get(why, printable(why))):
                children.append(child)
    return children


def read_crash(text: str) -> Crash | None:
    """The last one, since a child's may have come before."""
    text = text.rpartition(_FATAL)[2]
    for heading, frames in _split(text):
        if heading == "Current thread" and frames:
            return Crash(_visible(frames), in_native_thread=False)
    threads = read_faulthandler(text)
    return Crash(threads[0].frames, in_native_thread=True) if threads else None


def _split(text: str) -> list[tuple[str, list[Frame]]]:
    _, *parts = _THREAD.split(text)
    return [
        (
            heading,
            [
                Frame(_unescape(file), int(line), _unescape(name))
                for file, line, name in _FRAME.findall(body)
            ][::-1],
        )
        for heading, body in zip(parts[::2], parts[1::2], strict=True)
    ]


def _unescape(text: str) -> str:
    """faulthandler writes all but ASCII as escapes."""
    escape = r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U000[0-9a-f]{5}"
    return printable(re.sub(escape, lambda found: chr(int(found[0][2:], 16)), text))


def _visible(frames: list[Frame]) -> tuple[Frame, ...]:
    return shortened(_without_ours(frames))


def _without_ours(frames: list[Frame]) -> tuple[Frame, ...]:
    return tuple(frame for frame in frames if _OURS not in frame.file)


class _SpyFrame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _SpyThread(msgspec.Struct):
    os_thread_id: int | None
    frames: list[_SpyFrame]


def read_py_spy(output: bytes, pid: int) -> tuple[ThreadStack, ...]:
    """The main thread's native frames beneath its last Python frame."""
    try:
        threads = msgspec.json.decode(output, type=list[_SpyThread])
    except msgspec.DecodeError:
        return ()
    native = []
    for frame in next((each.frames for each in threads if each.os_thread_id == pid), []):
        if frame.filename.endswith(".py"):
            break
        native.append(Frame(printable(frame.filename), frame.line, printable(frame.name)))
    frames = tuple(reversed(native[:DEEPEST_STACK]))
    return (ThreadStack("MainThread, in native code", frames),) if frames else ()
