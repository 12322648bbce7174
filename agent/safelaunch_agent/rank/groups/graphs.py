"""Follows CUDA graphs. Their replays leave no record, and they keep NCCL from shutting down."""

import contextlib
import time
import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

from safelaunch_agent.rank import hooks, torch_private
from safelaunch_agent.rank.hooks import Hook


class Graphs:
    def __init__(self, lock: Callable[[], AbstractContextManager[object]]) -> None:
        self._lock = lock
        self._live: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
        self._counts_before: dict[str, int] = {}
        self.capturing = False
        self.last_capture_ns = 0
        self.replays = self.replays_with_collectives = 0
        self._communicating: set[int] = set()  # the graphs' ids
        self.captured_groups: set[str] = set()  # those with a collective in some graph

    def install(self) -> None:
        for hook in (Hook.CAPTURE_BEGIN, Hook.ACCELERATOR_CAPTURE_BEGIN):
            hooks.add(hook, self._begin)
        for hook in (Hook.CAPTURE_END, Hook.ACCELERATOR_CAPTURE_END):
            hooks.add(hook, self._end)
        for hook in (Hook.REPLAY, Hook.ACCELERATOR_REPLAY):
            hooks.add(hook, self._replay)

    def release(self, groups: Collection[str] | None = None) -> None:
        """Resets the graphs that use one of the groups, or else all: a send shows in no count."""
        for graph, used in list(self._live.items()):
            if groups is None or used.intersection(groups):
                with contextlib.suppress(Exception):
                    graph.reset()

    def _begin(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._lock():
            self.capturing, self._counts_before = True, _counts()
        try:
            return begin(*args, **kwargs)
        except BaseException:
            self.capturing = False
            raise

    def _end(self, end: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(graph, *args, **kwargs)
        finally:
            used = {name for name, n in _counts().items() if n != self._counts_before.get(name, 0)}
            self.captured_groups = self.captured_groups | used
            (self._communicating.add if used else self._communicating.discard)(id(graph))
            self.capturing, self.last_capture_ns = False, time.time_ns()
            with contextlib.suppress(TypeError):  # a subclass may be unhashable
                self._live[graph] = used

    def _replay(self, replay: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = replay(*args, **kwargs)
        self.replays += 1
        self.replays_with_collectives += bool(args) and id(args[0]) in self._communicating
        return result


def _counts() -> dict[str, int]:
    with contextlib.suppress(Exception):  # the heartbeat meets the same error, and reports it
        groups = torch_private.list_groups()
        return {each.name: each.operations for each in groups if each.backend == "nccl"}
    return {}
