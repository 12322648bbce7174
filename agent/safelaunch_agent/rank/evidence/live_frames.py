"""Takes other threads' frames without freezing the process.

Up to Python 3.11.7, `sys._current_frames()` allocates while it holds the list of threads. A garbage
collection that starts there may need that list, or hand the GIL to a thread that does.
"""

import gc
import operator
import sys
from collections.abc import Callable
from itertools import chain, compress
from types import FrameType
from typing import Any

from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.wording import printable

_call = operator.methodcaller("__call__")
_current_frames, _current_exceptions = sys._current_frames, sys._current_exceptions


def frames() -> dict[int, FrameType]:
    return _without_collection(_current_frames)


def stack_of(ident: int) -> list[FrameType]:
    """The outermost first. Let go of them at once, as they keep their variables alive."""
    stack = []
    frame: FrameType | None = frames()[ident]
    while frame:
        stack.append(frame)
        frame = frame.f_back
    return stack[::-1]


def frames_of(stack: list[FrameType]) -> list[Frame]:
    """Without our own."""
    return [frame_of(each) for each in stack if "/safelaunch_agent/" not in each.f_code.co_filename]


def frame_of(frame: FrameType) -> Frame:
    code = frame.f_code
    return Frame(printable(code.co_filename), frame.f_lineno or 0, printable(code.co_name))


def exceptions() -> dict[int, object]:
    return _without_collection(_current_exceptions)


def _without_collection(function: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    """All in one native call, so that no other thread sees the collector off, or switches it."""
    results: list[Any] = []
    if_it_was_on = compress([gc.enable], results)
    try:
        results.extend(map(_call, chain([gc.isenabled, gc.disable, function], if_it_was_on)))
    finally:
        if results == [True, None]:  # an audit hook has refused
            gc.enable()
    taken: dict[int, Any] = results[2]
    return taken
