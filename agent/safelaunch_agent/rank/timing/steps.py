"""Counts the steps of an unchanged script, by its optimizer's."""

import bisect
import functools
import sys
from collections.abc import Sequence
from itertools import pairwise
from types import ModuleType

from safelaunch_agent.model.time_use import StepTimes
from safelaunch_agent.rank import gaps, progress
from safelaunch_agent.rank.startup.import_hooks import after_import

UNUSUAL = 4  # times as long as three quarters of the steps around it
CONTEXT = 16


@functools.cache  # a fork has its parent's hook
def install() -> None:
    after_import("torch.optim.optimizer", _register)


def _register(optimizers: ModuleType) -> None:
    torch, note_step = sys.modules["torch"], progress.note_step

    def count_step(optimizer: object, *_: object) -> None:
        # A count in a compiled step would break its graph, or have it compiled anew each time.
        if not torch.compiler.is_compiling():
            note_step(id(optimizer))

    with gaps.costing("count its steps"):
        optimizers.register_optimizer_step_post_hook(count_step)


def longest_usual(durations: Sequence[float]) -> float:
    return UNUSUAL * sorted(durations)[3 * (len(durations) - 1) // 4]


def recent_seconds() -> float | None:
    ends = list(progress.step_ends)[-CONTEXT:]
    return (ends[-1] - ends[0]) / (len(ends) - 1) if ends[1:] else None


class StepReader:
    def __init__(self) -> None:
        self._count = progress.steps
        self._last_end = progress.step_ends[-1] if progress.step_ends else 0.0

    def take(self) -> StepTimes:
        """Those since the last call."""
        count, ends = progress.steps, list(progress.step_ends)
        first = max(bisect.bisect(ends, self._last_end) - 1, 0)
        around = [after - before for before, after in pairwise(ends[max(first - CONTEXT, 0) :])]
        own = around[min(first, CONTEXT) :]
        limit = longest_usual(around) if own else 0.0
        usual = [each for each in own if each <= limit]
        new, self._count = count - self._count, count
        began, self._last_end = self._last_end, ends[-1] if ends else 0.0
        number = progress.own_step()
        return StepTimes(
            count if number is None else number,
            new,
            len(usual),
            sum(usual),
            progress.step_counter,
            self._last_end - began,
        )
