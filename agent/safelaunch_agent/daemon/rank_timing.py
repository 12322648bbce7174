"""Follows where a node's ranks spend their time, and sends the head a summary each round."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from safelaunch_agent.daemon.health_checks import GpuChecks
from safelaunch_agent.diagnosis.slowness import tally
from safelaunch_agent.diagnosis.slowness.sampling_rate import LOW_RATE, SamplingRate
from safelaunch_agent.diagnosis.slowness.tally import Tally
from safelaunch_agent.diagnosis.slowness.trend import Trend
from safelaunch_agent.model.gpus import Gpu
from safelaunch_agent.model.rank_messages import Order
from safelaunch_agent.model.slowness import SPANS, Contention, GpuTimes, NodeTimes, RankTimes
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.time_use import SLICES, CollectiveTimes, TimeSlice, Use
from safelaunch_agent.model.timeouts import LAST_MOMENT
from safelaunch_agent.probes import contention, loader_samples
from safelaunch_agent.process.rank_process import RankProcess
from safelaunch_agent.system import clock
from safelaunch_agent.system.tasks import in_thread, within

WORKER_SAMPLES = 10  # for each slice in which a rank has waited for data
WAITED_FOR_DATA = 0.03


@dataclass(frozen=True)
class Outside:
    """By rank."""

    counters: Mapping[int, contention.Counters]
    gpus: Mapping[int, Gpu]


class RankTiming:
    def __init__(
        self,
        ranks: Sequence[RankProcess],
        gpus: GpuChecks,
        order: Callable[[RankProcess, Order, int], None],
        evidence: float,
    ) -> None:
        """`evidence` is `--slow-warning`."""
        self._ranks = ranks
        self._gpus = gpus
        self._order = order
        self._evidence = evidence
        self._has_slices = asyncio.Event()
        self._slices: dict[int, list[TimeSlice]] = {rank.rank: [] for rank in ranks}
        self._rate = SamplingRate()
        self._trends = {rank.rank: Trend() for rank in ranks}
        self._tallies = {span: self._new_tallies() for span in SPANS}

    def hear(self, rank: RankProcess, taken: TimeSlice) -> None:
        self._has_slices.set()
        self._slices[rank.rank].append(taken)
        self._trends[rank.rank].add(taken)
        for_data = sum(seconds for site, seconds, _ in taken.spent if site.use is Use.DATA)
        if for_data >= WAITED_FOR_DATA * sum(seconds for _, seconds, _ in taken.spent):
            loader_samples.ask(rank.workers_files[0], WORKER_SAMPLES, self._evidence / SLICES)

    async def keep_reporting(
        self, node: NodeTimes, is_sampled: bool, send: Callable[[NodeTimes], None]
    ) -> None:
        if is_sampled:
            await self._has_slices.wait()
        began, length, rounds = clock.now(), self._evidence / 2, 0
        starts = dict.fromkeys(SPANS, await self.look_from_outside())
        while True:
            rounds += 1
            while (left := began + rounds * length - clock.now()) > 0:
                await asyncio.sleep(left)
            if any(rank.exited for rank in self._ranks):
                return
            is_rough, on_gpu = self._rate.is_low, self._close_round()
            end, timed = await asyncio.gather(
                self.look_from_outside(), self.time_collectives([] if is_rough else on_gpu, length)
            )
            for span in (each for each in SPANS if rounds % each == 0):
                tallies, self._tallies[span] = self._tallies[span], self._new_tallies()
                # The recorder holds only the last steps, which do not stand for a long span.
                own = {each.rank: timed.get(each.rank) if span == 1 else None for each in on_gpu}
                ranks = await self.compare(starts[span], end, own if is_sampled else None)
                starts[span] = end
                if is_sampled:
                    ranks = [each for each in ranks if tallies[each.rank].samples]
                if span == 1:
                    ranks = [self._with_change(each, length) for each in ranks]
                summary = tally.sum_up(replace(node, span=span), tallies, ranks)
                send(tally.in_brief(summary) if is_rough and span == 1 else summary)

    def collect_workers(self, rank: RankProcess) -> list[tuple[Frame, ...]]:
        stacks = loader_samples.collect(rank.workers_files[1])
        for tallies in self._tallies.values():
            tallies[rank.rank].add_workers(stacks)
        return stacks

    async def look_from_outside(self) -> Outside:
        pids = {rank.rank: pid for rank in self._ranks if (pid := rank.script_pid)}
        counters, gpus = await asyncio.gather(
            in_thread(lambda: {rank: contention.read(pid) for rank, pid in pids.items()}),
            self._gpus.look(),
        )
        return Outside(counters, {rank: gpu for gpu in gpus for rank in gpu.ranks})

    async def time_collectives(
        self, ranks: Sequence[RankProcess], seconds: float
    ) -> dict[int, CollectiveTimes | None]:
        async def ask(rank: RankProcess) -> tuple[int, CollectiveTimes | None]:
            rank.collective_times.append(answer := asyncio.get_running_loop().create_future())
            self._order(rank, Order.TIME_COLLECTIVES, round(1000 * seconds))
            with contextlib.suppress(TimeoutError):
                return rank.rank, await within(LAST_MOMENT, answer)
            return rank.rank, None

        return dict(await asyncio.gather(*map(ask, ranks)))

    async def compare(
        self, start: Outside, end: Outside, on_gpu: Mapping[int, CollectiveTimes | None] | None
    ) -> list[RankTimes]:
        """`on_gpu` has the ranks that use one. Where that is unknown, each is taken to."""
        on_gpu = dict.fromkeys(end.gpus) if on_gpu is None else on_gpu
        held = await in_thread(_find_contention, start, end)
        return [
            RankTimes(
                rank,
                contention=held.get(rank, Contention()),
                gpu=_gpu_times(start, end, rank, on_gpu[rank]) if rank in on_gpu else None,
            )
            for rank in self._slices
        ]

    def _close_round(self) -> list[RankProcess]:
        """Returns the ranks that use a GPU."""
        slices, self._slices = self._slices, {rank: [] for rank in self._slices}
        for rank, needless in tally.count_needless(slices).items():
            for tallies in self._tallies.values():
                tallies[rank].add(slices[rank], needless)
        self._rate.close_round([each.steps for own in slices.values() for each in own])
        seconds = self._evidence * (LOW_RATE if self._rate.is_low else 1)
        for process in self._ranks:
            self.collect_workers(process)
            self._order(process, Order.SPREAD_SAMPLES, round(1000 * seconds))
        return [rank for rank in self._ranks if any(each.on_gpu for each in slices[rank.rank])]

    def _with_change(self, times: RankTimes, seconds: float) -> RankTimes:
        return replace(times, change=self._trends[times.rank].find_change(seconds))

    def _new_tallies(self) -> dict[int, Tally]:
        return {rank.rank: Tally() for rank in self._ranks}


def _find_contention(start: Outside, end: Outside) -> dict[int, Contention]:
    held = {
        rank: contention.between(start.counters[rank], counters)
        for rank, counters in end.counters.items()
        if rank in start.counters
    }
    pids = {end.counters[r].pid: r for r in held if held[r].cpu_wait >= contention.NOTICEABLE}
    for pid, name in (contention.find_neighbours(pids) if pids else {}).items():
        held[pids[pid]] = replace(held[pids[pid]], neighbour=name)
    return held


def _gpu_times(start: Outside, end: Outside, rank: int, timed: CollectiveTimes | None) -> GpuTimes:
    if not (rank in start.gpus and rank in end.gpus):
        return GpuTimes(collectives=timed)
    before, gpu = start.gpus[rank].load, end.gpus[rank]
    if (readings := gpu.load.readings - before.readings) <= 0:
        return GpuTimes(slowdowns=gpu.slowdowns, collectives=timed)
    idle = 1 - (gpu.load.busy - before.busy) / readings
    return GpuTimes(idle, (gpu.load.clock - before.clock) / readings, gpu.slowdowns, timed)
