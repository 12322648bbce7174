"""Looks at running ranks: are they at work, and where do they stand?"""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

import psutil

from safelaunch_agent.diagnosis.work import got_anything_done
from safelaunch_agent.protocol.control import SAMPLE_SECONDS, RankVitals
from safelaunch_agent.protocol.events import WorkSeen
from safelaunch_agent.protocol.instructions import TakeStacks
from safelaunch_agent.protocol.rank_messages import Sample
from safelaunch_agent.protocol.stacks import ThreadStack
from safelaunch_agent.runtime import descendants, procfs, stack_dumps, tcp_traffic, usage
from safelaunch_agent.runtime.rank_process import RankProcess
from safelaunch_agent.runtime.tasks import in_thread, within

ANSWER_TIMEOUT = 0.6
LONGEST_SAMPLE = 3.0


def measure_work(ranks: Sequence[RankProcess], loader: int | None) -> list[WorkSeen]:
    """It may block on `/proc`. While `--preload` imports, that `loader` stands in for the ranks."""
    sockets, seen = tcp_traffic.bytes_by_inode(), []
    for rank in ranks:
        with contextlib.suppress(psutil.Error):
            if pid := rank.script_pid or loader:
                tree = [descendants.Process(pid), *descendants.below(pid)]
                before, after = rank.usage, usage.measure(tree, rank.own_threads, sockets)
                rank.usage = after
                if before and after.time - before.time < LONGEST_SAMPLE:
                    in_kernel = "D" in map(procfs.state, rank.pids)
                    working = got_anything_done(before, after)
                    seen.append(WorkSeen(rank.local_rank, working, in_kernel, after.sending))
    return seen


async def take_stacks(
    rank: RankProcess, how: TakeStacks, ask: Callable[[], None]
) -> tuple[ThreadStack, ...]:
    """The rank is asked first: its answer has names and exceptions, and a signal's has not."""
    speaker, pid = rank.pythons.speaker, rank.speaker_pid
    if speaker is None:
        return ()
    wants_native = pid and how.native
    native = asyncio.ensure_future(in_thread(stack_dumps.native, pid)) if wants_native else None
    threads: tuple[ThreadStack, ...] = ()
    if not pid or procfs.state(pid) != "T":
        rank.surveys.append(answer := asyncio.get_running_loop().create_future())
        ask()
        with contextlib.suppress(TimeoutError):
            threads = tuple(view.stack for view in (await within(ANSWER_TIMEOUT, answer)).threads)
    beneath = await native if native else ()  # first, since it holds the process still
    if pid and speaker.beat and not threads and not rank.exited:
        beating_thread = speaker.beat.own_threads[0]
        threads = await in_thread(
            stack_dumps.by_signal, pid, beating_thread, rank.stack_file, how.fatal
        )
    return threads + beneath


async def take_vitals(
    rank: RankProcess, ask: Callable[[], None], clock: Callable[[], float]
) -> RankVitals:
    if rank.pid is None or rank.exited:
        return RankVitals(rank.rank, "exited" if rank.exited else rank.state, rank.pid)
    cpu_before, _ = await in_thread(_cpu_and_memory, rank.pid)
    began, sample = clock(), None
    answer: asyncio.Future[Sample] = asyncio.get_running_loop().create_future()
    rank.samples.append(answer)
    ask()
    with contextlib.suppress(TimeoutError):
        sample = await within(SAMPLE_SECONDS + ANSWER_TIMEOUT, answer)
    cpu, memory = await in_thread(_cpu_and_memory, rank.pid)
    beats = rank.pythons.speaker is not None
    return RankVitals(
        rank.rank,
        "stopped" if "T" in map(procfs.state, rank.pids) else rank.state if beats else "running",
        rank.pid,
        clock() - rank.last_beat if beats else None,
        sample.collectives_per_second if sample else None,
        rank.step,
        100 * max(cpu - cpu_before, 0) / max(clock() - began, 0.01),
        memory,
        sample.waiting_share if sample else None,
    )


def _cpu_and_memory(pid: int) -> tuple[float, int]:
    """Of the process and its descendants."""
    cpu, memory = 0.0, 0
    with contextlib.suppress(psutil.Error):
        for process in (descendants.Process(pid), *descendants.below(pid)):
            with contextlib.suppress(psutil.Error):
                cpu, memory = cpu + sum(process.cpu_times()[:4]), memory + process.memory_info().rss
    return cpu, memory
