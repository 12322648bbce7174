"""The only safe way to other threads' frames: no garbage collection may start meanwhile.

Up to Python 3.11, one starts within any allocation, and its finalizers may hand the GIL on. In
`sys._current_frames()`, which holds the list of threads, that freezes the process. In `f_back` or
`f_locals`, the other thread may return from the frame that is being read, which crashes it.
"""

import gc
import operator
import sys
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain, compress, takewhile
from types import FrameType
from typing import Any, TypeVar

from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.wording import printable

T = TypeVar("T")

_call = operator.methodcaller("__call__")
_caller, _variables = operator.attrgetter("f_back"), operator.attrgetter("f_locals")
_current_frames, _current_exceptions = sys._current_frames, sys._current_exceptions


def frames() -> dict[int, FrameType]:
    return _without_collection(_current_frames)


def stack_of(ident: int) -> list[FrameType]:
    """The outermost first. Let go of them at once, as they keep their variables alive."""
    return outwards_from(frames()[ident])[::-1]


def outwards_from(frame: FrameType) -> list[FrameType]:
    stack = [frame]
    callers = takewhile(bool, map(_caller, stack))  # it reads the list as that grows
    _without_collection(partial(stack.extend, callers))
    return stack


def variables_of(frame: FrameType) -> Mapping[str, Any]:
    variables: Mapping[str, Any] = _without_collection(partial(_variables, frame))
    return variables


def frames_of(stack: list[FrameType]) -> list[Frame]:
    """Without our own."""
    return [frame_of(each) for each in stack if "/safelaunch_agent/" not in each.f_code.co_filename]


def frame_of(frame: FrameType) -> Frame:
    code = frame.f_code
    return Frame(printable(code.co_filename), frame.f_lineno or 0, printable(code.co_name))


def exceptions() -> Mapping[int, object]:
    return _without_collection(_current_exceptions)


def _without_collection(function: Callable[[], T]) -> T:
    """All in one native call, so that no other thread sees the collector off, or switches it."""
    results: list[Any] = []
    if_it_was_on = compress([gc.enable], results)
    try:
        results.extend(map(_call, chain([gc.isenabled, gc.disable, function], if_it_was_on)))
    finally:
        if results == [True, None]:  # an audit hook has refused
            gc.enable()
    taken: T = results[2]
    return taken
