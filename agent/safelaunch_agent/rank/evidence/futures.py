"""Remembers the errors of futures that nobody has read. They are printed nowhere.

A script seldom keeps the future of a task that only fills a queue, so a later search would miss it.
"""

import contextlib
import itertools
import traceback
from collections.abc import Callable
from typing import Any

from safelaunch_agent.model.stacks import Loss, ThreadStack
from safelaunch_agent.rank import hooks
from safelaunch_agent.rank.evidence.stacks import headline, to_frames
from safelaunch_agent.rank.hooks import Hook

MOST_KEPT, MOST_SHOWN = 100, 2

# By the future's id. Not the error itself, whose frames would keep their tensors alive.
_unread: dict[int, ThreadStack] = {}


def install() -> None:
    _unread.clear()  # a fork has its parent's
    hooks.add(Hook.FUTURE_FAILURE, _note_failure)
    hooks.add(Hook.FUTURE_RESULT, _note_reading)
    hooks.add(Hook.FUTURE_EXCEPTION, _note_reading)


def unread() -> tuple[ThreadStack, ...]:
    return tuple(dict.fromkeys(_unread.copy().values()))[-MOST_SHOWN:]


def _note_failure(original: Callable[..., Any], future: Any, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.suppress(Exception):
        (error,) = itertools.chain(args, kwargs.values())
        frames = to_frames(traceback.walk_tb(error.__traceback__), with_source=False)
        text = headline(error)
        _unread[id(future)] = ThreadStack("a future", frames, died_of=text, loss=Loss.FUTURE)
        if len(_unread) > MOST_KEPT:
            del _unread[next(iter(_unread))]
    return original(future, *args, **kwargs)


def _note_reading(original: Callable[..., Any], future: Any, /, *args: Any, **kwargs: Any) -> Any:
    unread = _unread  # our globals may go before the last call
    try:
        return original(future, *args, **kwargs)
    finally:
        if vars(future).get("_exception") is not None:
            unread.pop(id(future), None)
