"""Samples the main thread: slowly for as long as the script takes steps, and fast on request.

Time is cut into slots, each with one sample at a moment that depends only on the slot's number. So
a node's ranks are sampled together, and no rhythm of the script's keeps time with ours.
"""

import gc
import math
import sys
from collections import defaultdict
from collections.abc import Callable

from safelaunch_agent.model.rank_messages import RankConfig
from safelaunch_agent.model.time_use import (
    MOST_STACKS,
    SAMPLES,
    SLICES,
    Burst,
    Flames,
    Path,
    Site,
    TimeSlice,
    Use,
)
from safelaunch_agent.rank import progress, torch_private
from safelaunch_agent.rank.evidence.meter import Meter
from safelaunch_agent.rank.timing import steps
from safelaunch_agent.rank.timing.looks import Look, MainThread

SHORTEST_SLOT = 0.007
WARM_UP = 2  # steps
LONGEST_STEP = 100_000  # in slots; of a longer one we keep the seconds, and not when it waited


def moment_of(slot: int, length: float) -> float:
    return (slot + hash((slot,)) % 1024 / 1024) * length


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


class Series:
    """The samples of one pace."""

    def __init__(self, seconds: float, meter: Meter, now: float, keeps_paths: bool) -> None:
        self.paths: list[tuple[Path, float]] | None = [] if keeps_paths else None
        self._collections = _full_collections()
        self._unsettled: tuple[Look, int] | None = None
        self._length = max(seconds / SAMPLES, SHORTEST_SLOT)
        self._meter = meter
        self._slot = int(now / self._length) + 1
        self.due = moment_of(self._slot, self._length)
        self._steps = steps.StepReader()
        self._collectives = meter.started
        self._in_pipeline = False
        self._open: defaultdict[Site, int] = defaultdict(int)  # the slots of the step under way
        self._closed: dict[Site, tuple[int, int]] = {}  # slots, and steps
        self._first_slot, self._waited = self._slot, bytearray()
        self.seconds = 0.0  # of the closed steps

    def add(self, look: Look | None, now: float) -> None:
        """A look is late if the main thread has held the GIL, and counts for each slot it missed.

        That thread gives the GIL up on the same line, so the line is right. A collection is known
        by the delay: a callback in `gc.callbacks` would swallow the errors of signal handlers.
        """
        is_late = now - self.due > 1.2 * sys.getswitchinterval()
        slot = int(now / self._length)
        slot += moment_of(slot, self._length) <= now
        slots, self._slot = max(slot - self._slot, 1), max(slot, self._slot + 1)
        self.due = moment_of(self._slot, self._length)
        look = look or Look(Site(Use.OTHER), False, ())
        self._in_pipeline |= look.in_pipeline
        self._waited += bytes([look.site.use is Use.PEERS]) * min(slots, LONGEST_STEP)
        if len(self._waited) >= LONGEST_STEP:
            self._first_slot, self._waited = self._slot, bytearray()

        before, self._collections = self._collections, _full_collections()
        has_collected = before != self._collections
        self.settle(has_collected)
        if is_late and not has_collected:  # a finalizer lets us in before the collection counts
            self._unsettled = look, slots
        else:
            self._count(look, slots, by_collector=is_late)

    def settle(self, has_collected: bool = False) -> None:
        if self._unsettled:
            self._count(*self._unsettled, by_collector=has_collected)
            self._unsettled = None

    def _count(self, look: Look, slots: int, by_collector: bool) -> None:
        site = Site(Use.COLLECTOR, look.site.line, look.site.within) if by_collector else look.site
        self._open[site] += slots
        if self.paths is not None:
            self.paths.append(((site.use, look.frames), slots * self._length))

    def close_step(self) -> None:
        """Until then its samples do not count: what follows the last step is no training."""
        for site, slots in self._open.items():
            earlier, count = self._closed.get(site, (0, 0))
            self._closed[site] = earlier + slots, count + 1
            self.seconds += slots * self._length
        self._open.clear()

    def take_slice(self) -> TimeSlice:
        closed, started = self._closed.items(), self._meter.started
        taken = TimeSlice(
            tuple((site, slots * self._length, count) for site, (slots, count) in closed),
            round(self.seconds / self._length),
            self._steps.take(),
            max(started - self._collectives, 0),
            self._first_slot,
            bytes(self._waited),
            torch_private.cuda_is_in_use(),
            self._in_pipeline,
            self._meter.has_subgroups,
        )
        self._closed, self.seconds, self._collectives = {}, 0.0, started
        self._first_slot, self._waited = self._slot, bytearray()
        return taken


class _Request:
    def __init__(self, milliseconds: int, meter: Meter, now: float) -> None:
        self.series = Series(milliseconds / 1000, meter, now, keeps_paths=True)
        self.ends = [now + milliseconds / 2000, now + milliseconds / 1000]  # of its halves
        self.halves: list[TimeSlice] = []


class Sampler:
    def __init__(
        self, config: RankConfig, meter: Meter, post: Callable[[TimeSlice | Burst], None]
    ) -> None:
        self._evidence = config.slow_warning
        self._meter = meter
        self._post = post
        self._main = MainThread()
        self._steady: Series | None = None
        self._requests: dict[int, _Request] = {}
        self._steps = 0
        self.due = math.inf

    def request(self, milliseconds: int, now: float) -> None:
        self._requests.setdefault(milliseconds, _Request(milliseconds, self._meter, now))
        self._plan()

    def spread_over(self, seconds: float) -> None:
        """The next beat begins the new series."""
        if not math.isclose(seconds, self._evidence, abs_tol=0.001):
            self._evidence, self._steady = seconds, None
            self._plan()

    def on_beat(self, now: float) -> None:
        """Slices go with a beat, when the agent wakes anyway."""
        if self._steady is None:
            if self._evidence and progress.steps >= WARM_UP:
                self._steady = Series(self._evidence, self._meter, now, keeps_paths=False)
                self._plan()
        elif self._steady.seconds >= self._evidence / SLICES:
            self._post(self._steady.take_slice())

    def sample(self, now: float) -> None:
        look = self._main.look(with_frames=bool(self._requests))
        if self._steady and now >= self._steady.due:
            if progress.steps != self._steps:
                self._steps = progress.steps
                self._steady.close_step()
            self._steady.add(look, now)
        for milliseconds, request in list(self._requests.items()):
            if now >= request.series.due:
                request.series.add(look, now)
                request.series.close_step()
                self._answer_if_due(milliseconds, request, now)
        self._plan()

    def _answer_if_due(self, milliseconds: int, request: _Request, now: float) -> None:
        if now < request.ends[len(request.halves)]:
            return
        self._meter.measure()
        request.series.settle()
        request.series.close_step()
        request.halves.append(request.series.take_slice())
        if request.halves[1:]:
            del self._requests[milliseconds]
            first, second = request.halves
            flames = Flames.of(request.series.paths or (), MOST_STACKS)
            self._post(Burst(milliseconds, (first, second), flames, steps.recent_seconds()))

    def _plan(self) -> None:
        series = self._steady, *(each.series for each in self._requests.values())
        self.due = min((each.due for each in series if each), default=math.inf)
