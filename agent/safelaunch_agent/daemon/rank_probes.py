"""Looks at running ranks: are they at work, and where do they stand?"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Sequence

import psutil

from safelaunch_agent.diagnosis.failures import printed_errors
from safelaunch_agent.diagnosis.ranks.work import got_anything_done
from safelaunch_agent.model.events import (
    LingerSeen,
    NodeEvent,
    RankSeen,
    SaveSeen,
    StacksTaken,
    WorkSeen,
)
from safelaunch_agent.model.instructions import LookForSave, TakeStacks
from safelaunch_agent.model.outlook import Outlook
from safelaunch_agent.model.rank_messages import Order
from safelaunch_agent.model.stacks import Stacks, ThreadStack, fold
from safelaunch_agent.model.timeouts import POLL, TIME_FOR_RANK, TIME_TO_SHOW, Timeouts
from safelaunch_agent.model.wording import printable
from safelaunch_agent.output.logs import Logs
from safelaunch_agent.probes import (
    checkpoints,
    process_tree,
    procfs,
    stack_dumps,
    tcp_traffic,
    usage,
)
from safelaunch_agent.probes.linger import LingerWatch
from safelaunch_agent.process.guard import Guard
from safelaunch_agent.process.rank_process import RankProcess
from safelaunch_agent.system import clock
from safelaunch_agent.system.tasks import in_thread, spawn, within


class RankProbes:
    def __init__(
        self,
        ranks: Sequence[RankProcess],
        guard: Guard,
        order: Callable[[RankProcess, Order], None],
        logs: Logs,
        post: Callable[[NodeEvent], None],
    ) -> None:
        self._logs = logs
        self._ranks = ranks
        self._guard = guard
        self._order = order
        self._post = post
        self._measuring: asyncio.Task[None] | None = None

    async def watch_silent_ranks(self, timeouts: Timeouts, interval: float) -> None:
        """A rank that beats needs no look, unless a wait in the kernel has a limit."""
        limited = timeouts.uninterruptible < math.inf
        silence = -math.inf if limited else timeouts.missed_beat
        while not all(rank.exited for rank in self._ranks):
            first_silent_at = min(rank.last_beat for rank in self._ranks) + silence
            await asyncio.sleep(max(interval, first_silent_at - clock.now()))
            for rank in self._ranks:
                if rank.pid and not rank.exited and clock.now() - rank.last_beat > silence:
                    states = set(map(procfs.state, rank.pids))
                    self._post(RankSeen(rank.local_rank, *(each in states for each in "TDt")))

    def measure_work(self, local_ranks: Sequence[int]) -> None:
        if not self._measuring or self._measuring.done():
            self._measuring = spawn(self._report_work([self._ranks[each] for each in local_ranks]))

    async def report_stacks(self, rank: RankProcess, how: TakeStacks) -> None:
        threads = await self._take_stacks(rank, how)
        if not rank.exited:
            self._post(StacksTaken(rank.local_rank, threads, how.quick))

    async def report_save(self, rank: RankProcess, how: LookForSave, folder: str | None) -> None:
        threads: tuple[ThreadStack, ...] = ()
        if how.again:
            await asyncio.sleep(2 * POLL)
            threads = await self._take_stacks(rank, TakeStacks(rank.local_rank, quick=True))
        files = await in_thread(_find_saved_files, rank.pid, folder) if rank.pid else ()
        if not rank.exited:
            self._post(SaveSeen(rank.local_rank, files, threads, rank.has_handler(how.signal)))

    async def report_lingering(
        self, rank: RankProcess, watch: LingerWatch, output_is_held_up: bool
    ) -> None:
        outlook = await in_thread(watch.look, rank.own_threads)
        if not rank.exited:
            self._post(LingerSeen(rank.local_rank, Outlook() if output_is_held_up else outlook))

    async def all_stacks(self) -> tuple[Stacks, ...]:
        async def stacks(rank: RankProcess) -> Stacks:
            how = TakeStacks(rank.local_rank, deep=True)
            return Stacks((rank.rank,), await self._take_stacks(rank, how))

        return fold(await asyncio.gather(*(stacks(e) for e in self._ranks if not e.exited)))

    async def _report_work(self, ranks: Sequence[RankProcess]) -> None:
        loader = None if self._guard.loaded.is_set() else self._guard.pid
        for seen in await in_thread(_measure_work, ranks, loader):
            if not self._ranks[seen.local_rank].exited:
                self._post(seen)

    async def _take_stacks(self, rank: RankProcess, how: TakeStacks) -> tuple[ThreadStack, ...]:
        """The rank is asked first: its answer has names and exceptions, and a signal's has not."""
        speaker, pid = rank.pythons.speaker, rank.speaker_pid
        if speaker is None:
            return ()
        wants_native = pid and how.deep and how.fatal
        native = asyncio.ensure_future(in_thread(stack_dumps.native, pid)) if wants_native else None
        threads: tuple[ThreadStack, ...] = ()
        if not pid or procfs.state(pid) != "T":
            rank.stack_answers.append(answer := asyncio.get_running_loop().create_future())
            thorough = Order.LAST_STACKS if how.fatal else Order.STACKS
            self._order(rank, Order.THREADS if how.quick else thorough)
            with contextlib.suppress(TimeoutError):
                said = await within(TIME_FOR_RANK, answer)
                threads = (*(view.stack for view in said.threads), *said.unread)
        if threads and how.deep and how.fatal and not rank.exited:  # the rest may take too long
            self._post(StacksTaken(rank.local_rank, threads, quick=True))
        beneath = await native if native else ()  # first, since it holds the process still
        may_signal = how.fatal or not how.quick
        if pid and speaker.beat and may_signal and not threads and not rank.exited:
            beating_thread = speaker.beat.own_threads[0]
            threads = await in_thread(
                stack_dumps.by_signal, pid, beating_thread, rank.stack_file, how.fatal
            )
        if not threads:
            return beneath
        threads += beneath + self._read_printed_errors(rank)
        if pid and how.deep and not rank.exited:
            threads += await in_thread(_look_at_children, rank, pid, how.fatal)
        return threads

    def _read_printed_errors(self, rank: RankProcess) -> tuple[ThreadStack, ...]:
        stderr = self._logs.end_of_stderr(rank.local_rank)
        printed_at = clock.now() - self._logs.time_since_traceback(rank.local_rank)
        has_gone_on = printed_at > rank.progressed_after and not rank.pythons.has_heard_an_end
        return printed_errors.find_the_dead(stderr, last_is_recent=has_gone_on)


def _look_at_children(rank: RankProcess, pid: int, fatal: bool) -> tuple[ThreadStack, ...]:
    living = stack_dumps.of_children(pid, rank.stack_file, fatal)
    return living + stack_dumps.of_crashed_children(rank.crash_file)


def _find_saved_files(pid: int, folder: str | None) -> tuple[str, ...]:
    pids = [pid, *(each.pid for each in process_tree.below(pid))]
    return tuple(map(printable, checkpoints.being_written(pids, folder)))


def _measure_work(ranks: Sequence[RankProcess], loader: int | None) -> list[WorkSeen]:
    """It may block on `/proc`. While `--preload` imports, that `loader` stands in for the ranks."""
    sockets, seen = tcp_traffic.bytes_by_inode(), []
    for rank in ranks:
        with contextlib.suppress(psutil.Error):
            if pid := rank.script_pid or loader:
                tree = [process_tree.Process(pid), *process_tree.below(pid)]
                before, after = rank.usage, usage.measure(tree, rank.own_threads, sockets)
                rank.usage = after
                if before and after.time - before.time < TIME_TO_SHOW:
                    in_kernel = "D" in map(procfs.state, rank.pids)
                    working = got_anything_done(before, after)
                    seen.append(WorkSeen(rank.local_rank, working, in_kernel, after.sending))
    return seen
