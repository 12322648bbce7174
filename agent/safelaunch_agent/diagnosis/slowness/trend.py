"""Finds the step from which one rank's steps have been longer, and what has grown.

The time before is all of it. Its fastest stretch was rejected: in a noisy job that is always faster
than the present.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from safelaunch_agent.model.slowness import Change
from safelaunch_agent.model.time_use import WAITS, Site, TimeSlice, Use

MOST_BLOCKS, MOST_SITES = 96, 40
FEWEST_BLOCKS = 3  # on each side
STANDARD_ERRORS = 6
SMALLEST = 1.05
SHARED_BY_DESIGN = (Use.EVALUATING, Use.COMPILING)


@dataclass(frozen=True)
class Block:
    last_step: int
    steps: int
    usual_steps: int
    usual_seconds: float
    sites: dict[Site, float]

    @property
    def pace(self) -> float:
        return self.usual_seconds / self.usual_steps


class Trend:
    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._counter = 0

    def add(self, taken: TimeSlice) -> None:
        steps = taken.steps
        if steps.counter != self._counter:
            self._blocks, self._counter = [], steps.counter
        if steps.usual_count:
            sites = {site: seconds for site, seconds, _ in taken.spent}
            blocks = self._blocks
            blocks.append(
                Block(steps.last, steps.count, steps.usual_count, steps.usual_seconds, sites)
            )
            if len(blocks) > MOST_BLOCKS:  # the recent half stays fine
                pairs = range(MOST_BLOCKS // 2)
                at = min(pairs, key=lambda n: blocks[n].steps + blocks[n + 1].steps)
                blocks[at : at + 2] = [_join(blocks[at : at + 2])]

    def find_change(self, seconds: float) -> Change | None:
        """One that has held for the last `seconds`."""
        blocks = self._blocks
        if (split := _find_split(blocks)) is None:
            return None
        # The change lies in one of the two blocks at the split, so neither stands for its side.
        before, since = _join(blocks[: split - 1]), blocks[split + 1 :]
        lengths = accumulate(each.usual_seconds for each in reversed(since))
        after = _join(since[-max(sum(each <= seconds for each in lengths), 1) :])
        if after.pace < SMALLEST * before.pace:
            return None
        grown, growth = _find_growth(before, after)
        if grown and grown.use in SHARED_BY_DESIGN:
            return None
        around = _join(blocks[split - 1 : split + 1])
        slow_part = (around.pace - before.pace) / (_join(since).pace - before.pace or math.inf)
        step = around.last_step - round(around.steps * min(max(slow_part, 0), 1))
        return Change(step, before.pace, after.pace, grown, growth)


def _find_split(blocks: Sequence[Block]) -> int | None:
    """Where the means of the two sides differ most, if beyond what the blocks vary by."""
    steps = [0, *accumulate(each.usual_steps for each in blocks)]
    seconds = [0.0, *accumulate(each.usual_seconds for each in blocks)]

    def explained(at: int) -> float:
        later = steps[-1] - steps[at]
        rise = (seconds[-1] - seconds[at]) / later - seconds[at] / steps[at]
        return max(rise, 0) ** 2 * steps[at] * later / steps[-1]

    split = max(range(FEWEST_BLOCKS, len(blocks) - FEWEST_BLOCKS + 1), key=explained, default=None)
    if split is None:
        return None
    mean = seconds[-1] / steps[-1]
    spread = sum(each.usual_steps * (each.pace - mean) ** 2 for each in blocks)
    variance = max(spread - explained(split), 0) / (len(blocks) - 2)
    return split if explained(split) > STANDARD_ERRORS**2 * variance else None


def _find_growth(before: Block, after: Block) -> tuple[Site | None, float]:
    growth = {
        site: seconds / after.steps - before.sites.get(site, 0.0) / before.steps
        for site, seconds in after.sites.items()
    }
    # A wait grows with whatever a peer does, so it comes second.
    waits = sum(each for site, each in growth.items() if site.use in WAITS)
    is_own = waits < (after.pace - before.pace) / 2
    candidates = (site for site in growth if (site.use not in WAITS) == is_own)
    grown = max(candidates, key=growth.__getitem__, default=None)
    return grown, growth[grown] if grown else 0.0


def _join(blocks: Sequence[Block]) -> Block:
    sites: defaultdict[Site, float] = defaultdict(float)
    for block in blocks:
        for site, seconds in block.sites.items():
            sites[site] += seconds
    return Block(
        blocks[-1].last_step,
        sum(each.steps for each in blocks),
        sum(each.usual_steps for each in blocks),
        sum(each.usual_seconds for each in blocks),
        dict(sorted(sites.items(), key=lambda pair: -pair[1])[:MOST_SITES]),
    )
