"""Reads the stacks that faulthandler and py-spy print."""

import re

import msgspec

from safelaunch_agent.model.stacks import DEEPEST_STACK, Crash, Frame, ThreadStack
from safelaunch_agent.model.wording import printable

_THREAD = re.compile(r"^(Current thread|Thread|Stack) .*:$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_OURS = "/safelaunch_agent/"


def read_faulthandler(text: str) -> tuple[ThreadStack, ...]:
    """The main thread first, and without our own. faulthandler gives no names."""
    stacks = [frames for _, frames in _split(text) if frames]
    scripts = [frames for frames in reversed(stacks) if _OURS not in frames[0].file]
    return tuple(
        ThreadStack("another thread" if index else "MainThread", _visible(frames))
        for index, frames in enumerate(scripts)
    )


def read_crash(text: str) -> Crash | None:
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
    return tuple(frame for frame in frames if _OURS not in frame.file)[-DEEPEST_STACK:]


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
