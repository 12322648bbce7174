"""Sums up the times that NCCL's recorder has measured on the GPU.

The rank that comes last to a collective waits least in it. But DDP's and FSDP's collectives overlap
the compute, so a lead of a few percent shows in each of them anew, and their sum would make it
fifty. The longest of a step cannot overstate it.
"""

import bisect
import math
import time
from collections.abc import Sequence

from safelaunch_agent.model.time_use import CollectiveTimes
from safelaunch_agent.rank import progress
from safelaunch_agent.rank.timing.steps import longest_usual
from safelaunch_agent.rank.torch_private import Record

A_FEW_NUMBERS = 1024


def of_last(seconds: float, records: Sequence[Record]) -> CollectiveTimes:
    to_wall_clock = time.time() - time.monotonic()
    since = time.monotonic() - seconds
    return sum_up(records, [each + to_wall_clock for each in [*progress.step_ends] if each > since])


def sum_up(records: Sequence[Record], step_ends: Sequence[float]) -> CollectiveTimes:
    by_step: dict[int, list[Record]] = {}
    for record in records:
        by_step.setdefault(bisect.bisect(step_ends, record.created_ns / 1e9), []).append(record)
    first = min(by_step, default=0)  # the recorder may have dropped its beginning
    steps = [
        (step_ends[index] - step_ends[index - 1], [each for each in own if each.seconds])
        for index, own in by_step.items()
        if first < index < len(step_ends) and all(each.done for each in own)
    ]
    limit = longest_usual([length for length, _ in steps]) if steps else 0.0
    if not (steps := [(length, own) for length, own in steps if length <= limit and own]):
        return CollectiveTimes()
    whole = sum(length for length, _ in steps)
    timed = [each for _, own in steps for each in own if not each.operation.startswith("send")]
    longest = [max(each.seconds for each in own) for _, own in steps]
    rest = [length - wait for (length, _), wait in zip(steps, longest, strict=True)]
    tenth = len(steps) // 10
    # A network that varies makes the waits vary too, but leaves the rest of each step alone.
    needless = min(
        sum(longest) - len(steps) * sorted(longest)[tenth],
        len(steps) * sorted(rest)[-1 - tenth] - sum(rest),
    )
    return CollectiveTimes(
        len(steps),
        sum(longest) / whole,
        sum(each.seconds for each in timed) / whole,
        max(needless, 0.0) / whole,
        sum(each.seconds for each in timed if _overlaps_nothing(each)) / whole,
    )


def _overlaps_nothing(record: Record) -> bool:
    numbers = sum(math.prod(shape) for _, shape in record.inputs)
    return record.point_to_point or numbers <= A_FEW_NUMBERS
