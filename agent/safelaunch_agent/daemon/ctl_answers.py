"""A node's answers to `safelaunch-ctl status`, `profile` and `stacks`."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

import psutil

from safelaunch_agent.daemon.rank_probes import RankProbes
from safelaunch_agent.daemon.rank_timing import RankTiming
from safelaunch_agent.diagnosis.slowness import tally
from safelaunch_agent.model import profile
from safelaunch_agent.model.ctl_messages import CtlQuery, NodeAnswer, RankVitals, Verb
from safelaunch_agent.model.profile import Profile
from safelaunch_agent.model.rank_messages import Order
from safelaunch_agent.model.slowness import NodeTimes, RankTimes
from safelaunch_agent.model.time_use import MOST_STACKS, WAITS, Burst, Flames, Use
from safelaunch_agent.model.timeouts import IDLE_POLL, TIME_FOR_RANK
from safelaunch_agent.probes import loader_samples, process_tree, procfs
from safelaunch_agent.process.rank_process import RankProcess
from safelaunch_agent.system import clock
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import first_of, in_thread, within

WORKER_SAMPLES = 20  # a second, from all workers of a rank together


class CtlAnswers:
    def __init__(
        self,
        ranks: Sequence[RankProcess],
        probes: RankProbes,
        timing: RankTiming,
        order: Callable[[RankProcess, Order, int], None],
    ) -> None:
        self._ranks = ranks
        self._probes = probes
        self._timing = timing
        self._order = order

    async def answer(self, query: CtlQuery, node_id: str) -> NodeAnswer:
        if query.verb is Verb.STACKS:
            return NodeAnswer(query.id, node_id, stacks=await self._probes.all_stacks())
        if query.verb is Verb.PROFILE:
            each = await asyncio.gather(*(self._profile(rank, query) for rank in self._ranks))
            profiles = profile.fold(filter(None, each), query.most_stacks)
            return NodeAnswer(query.id, node_id, profiles=profiles)
        start = asyncio.ensure_future(self._timing.look_from_outside())
        seen = await asyncio.gather(*(self._take_vitals(rank, query) for rank in self._ranks))
        bursts = {vitals.rank: burst for vitals, burst in seen if burst}
        halves: tuple[NodeTimes, ...] = ()
        if query.wants_times and bursts:
            on_gpu = [
                e for e in self._ranks if e.rank in bursts and bursts[e.rank].halves[1].on_gpu
            ]
            end, timed = await asyncio.gather(
                self._timing.look_from_outside(), self._timing.time_collectives(on_gpu, 60)
            )
            halves = _halves(bursts, await self._timing.compare(await start, end, timed))
        return NodeAnswer(query.id, node_id, tuple(vitals for vitals, _ in seen), halves=halves)

    async def _sample(self, rank: RankProcess, milliseconds: int) -> Burst | None:
        """A rank that holds the GIL does not answer."""
        answer: asyncio.Future[Burst] = asyncio.get_running_loop().create_future()
        rank.bursts.setdefault(milliseconds, []).append(answer)
        self._order(rank, Order.SAMPLE, milliseconds)
        with contextlib.suppress(TimeoutError):
            return await within(milliseconds / 1000 + 2 * TIME_FOR_RANK, answer)
        return None

    async def _profile(self, rank: RankProcess, query: CtlQuery) -> Profile | None:
        async def keep_asking_workers() -> None:
            while True:
                loader_samples.ask(rank.workers_files[0], WORKER_SAMPLES, IDLE_POLL)
                await asyncio.sleep(IDLE_POLL)

        if rank.exited or not rank.pythons.speaker:
            return None
        self._timing.collect_workers(rank)
        burst = await first_of(self._sample(rank, query.milliseconds), keep_asking_workers())
        stacks = self._timing.collect_workers(rank)
        paths = (((Use.DATA, e) if tally.is_loading(e) else (Use.OTHER, ()), 1.0) for e in stacks)
        workers = Flames.of(paths, MOST_STACKS)
        if burst is None:
            return None
        return Profile((rank.rank,), (HOST,), burst.step_seconds, burst.flames, workers)

    async def _take_vitals(
        self, rank: RankProcess, query: CtlQuery
    ) -> tuple[RankVitals, Burst | None]:
        if rank.pid is None or rank.exited:
            return RankVitals(rank.rank, "exited" if rank.exited else rank.state, rank.pid), None
        cpu_before, _ = await in_thread(_cpu_and_memory, rank.pid)
        began = clock.now()
        burst = await self._sample(rank, query.milliseconds)
        cpu, memory = await in_thread(_cpu_and_memory, rank.pid)
        beats, is_stopped = rank.pythons.speaker is not None, "T" in map(procfs.state, rank.pids)
        halves = burst.halves if burst else ()
        spent = [(site.use, seconds) for half in halves for site, seconds, _ in half.spent]
        whole = sum(seconds for _, seconds in spent)
        vitals = RankVitals(
            rank.rank,
            "stopped" if is_stopped else rank.state if beats else "running",
            rank.pid,
            clock.now() - rank.last_beat if beats else None,
            sum(each.collectives for each in halves) / whole if whole else None,
            (burst and burst.halves[1].steps.last) or rank.step,
            100 * max(cpu - cpu_before, 0) / max(clock.now() - began, 0.01),
            memory,
            sum(seconds for use, seconds in spent if use in WAITS) / whole if whole else None,
            step_seconds=burst.step_seconds if burst else None,
        )
        return vitals, burst


def _halves(bursts: dict[int, Burst], outside: list[RankTimes]) -> tuple[NodeTimes, ...]:
    halves = []
    for half in (0, 1):
        slices = {rank: [burst.halves[half]] for rank, burst in bursts.items()}
        tallies = {rank: tally.Tally() for rank in slices}
        for rank, needless in tally.count_needless(slices).items():
            tallies[rank].add(slices[rank], needless)
        own = [each for each in outside if each.rank in tallies]
        halves.append(tally.sum_up(NodeTimes("", HOST, ()), tallies, own))
    return tuple(halves)


def _cpu_and_memory(pid: int) -> tuple[float, int]:
    """Of the process and its descendants."""
    cpu, memory = 0.0, 0
    with contextlib.suppress(psutil.Error):
        for process in (process_tree.Process(pid), *process_tree.below(pid)):
            with contextlib.suppress(psutil.Error):
                cpu, memory = cpu + sum(process.cpu_times()[:4]), memory + process.memory_info().rss
    return cpu, memory
