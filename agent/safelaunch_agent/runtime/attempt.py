"""The processes of one attempt on one node: starts them, watches them and signals them."""

import asyncio
import contextlib
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import psutil

from safelaunch_agent import bootstrap_variables
from safelaunch_agent.diagnosis.native_errors import read_last_words
from safelaunch_agent.protocol import events, instructions
from safelaunch_agent.protocol.control import NodeAnswer, Query, Verb
from safelaunch_agent.protocol.incidents import EXIT_BAD_INPUT, Cause, Incident
from safelaunch_agent.protocol.messages import PROTOCOL_VERSION, Placement
from safelaunch_agent.protocol.rank_messages import Order, RankConfig, RankMessage
from safelaunch_agent.protocol.stacks import Stacks, fold
from safelaunch_agent.protocol.wording import exit_code
from safelaunch_agent.runtime import (
    descendants,
    environment,
    examination,
    own_name,
    procfs,
    stack_dumps,
)
from safelaunch_agent.runtime.cgroup import MemoryWatch
from safelaunch_agent.runtime.channel import Channel
from safelaunch_agent.runtime.gpu_checks import GpuChecks
from safelaunch_agent.runtime.guard import Guard, SpawnError
from safelaunch_agent.runtime.guard_messages import Spawn
from safelaunch_agent.runtime.linger import LingerWatch
from safelaunch_agent.runtime.logs import Logs
from safelaunch_agent.runtime.rank_process import RankProcess
from safelaunch_agent.runtime.rank_talk import RankTalk
from safelaunch_agent.runtime.site import Site
from safelaunch_agent.runtime.spec import LaunchError
from safelaunch_agent.runtime.tasks import first_of, in_thread, spawn

WRAPPED_POLL = 0.05


@dataclass(frozen=True)
class Surroundings:
    """What outlasts an attempt."""

    site: Site
    guard: Guard
    logs: Logs
    channel: Channel[RankMessage]
    post: Callable[[events.NodeEvent], None]
    job_nonce: str
    endpoint: tuple[str, int] | None
    variables: dict[str, str]


class Attempt:
    def __init__(self, around: Surroundings, placement: Placement) -> None:
        self._around = around
        self._site, self._post = around.site, around.post
        self.placement = placement
        spec = around.site.spec
        self._command = environment.check_command(spec) if placement.checking else spec.command
        files = around.site.folder / "stacks"
        shutil.rmtree(files, ignore_errors=True)  # those of the last attempt
        with contextlib.suppress(OSError):  # a full disk costs only the stacks
            files.mkdir()
        self._ranks = [
            RankProcess(i, placement.first_rank + i, f"{files}/live-{i}", f"{files}/crash-{i}")
            for i in range(around.site.spec.ranks)
        ]
        self._store_host = placement.master_addr
        self._stopped = asyncio.Event()
        self._memory = MemoryWatch()
        self._talk = RankTalk(around.site, around.channel, around.post)
        self.gpus = GpuChecks(around.site, self._ranks)
        self._measuring: asyncio.Task[None] | None = None
        spawn(self._run())

    async def _run(self) -> None:
        spec = self._site.spec
        try:
            if not self.placement.checking or await self._gpus_are_fit():
                await self._start_ranks()
        except LaunchError as error:
            incident = Incident(Cause.BAD_INPUT, self._site.host, str(error), error.exit_code)
            self._post(events.Fault(incident))
        for rank in self._ranks:
            if rank.pid is None:
                self._report_exit(rank, None)
        silence = 1.5 * spec.timeouts.beat_interval
        watches_kernel = spec.timeouts.uninterruptible < math.inf
        while not all(rank.exited for rank in self._ranks):
            # A rank that beats needs no look, so there is no need to wake up for one.
            until_silent = (
                min(rank.last_beat for rank in self._ranks) + silence - self._site.clock()
            )
            await asyncio.sleep(max(spec.monitor_interval, 0 if watches_kernel else until_silent))
            self._look_at_ranks(silent_for=-math.inf if watches_kernel else silence)

    async def _gpus_are_fit(self) -> bool:
        problems = await first_of(self.gpus.find_unfit(), self._stopped.wait())
        if not isinstance(problems, list):
            return False
        host = self._site.host
        for problem in problems:
            self._site.console.say(f"preflight: {host} {problem}")
        if problems:
            self._post(events.Fault(Incident(Cause.NODE_BROKEN, host, f"preflight: {problems[0]}")))
        return not problems

    async def _start_ranks(self) -> None:
        spec, around = self._site.spec, self._around
        if self._command.script and not os.path.exists(self._command.script):
            raise LaunchError(f"{self._command.script} does not exist here; check the path")
        shared = around.variables | await own_name.remedies(self.placement)
        variables = [
            environment.torchrun_variables(spec, self.placement, rank.local_rank) | shared
            for rank in self._ranks
        ]
        self._store_host = variables[0]["MASTER_ADDR"]
        await around.logs.begin_attempt(self.placement, variables)
        await first_of(around.guard.loaded.wait(), self._stopped.wait())
        for rank, own_variables in zip(self._ranks, variables, strict=True):
            if not self._stopped.is_set():
                await self._start(rank, own_variables)

    async def _start(self, rank: RankProcess, variables: dict[str, str]) -> None:
        spec, logs = self._site.spec, self._around.logs
        config = self._configure(rank, spec.instrument and logs.hides_stdout(rank.local_rank))
        if spec.instrument or self.placement.checking:
            variables |= bootstrap_variables.for_rank(config, os.environ.get("PYTHONPATH"))
        request = Spawn(
            [os.fsencode(each) for each in environment.argv(self._command, rank.local_rank)],
            {os.fsencode(name): os.fsencode(value) for name, value in variables.items()},
            spec.cpus[rank.local_rank] if spec.cpus else None,
            shares_console=config.console is not None,
            fresh=self.placement.checking,
            descriptor_limit=self._site.ranks_descriptor_limit,
            script_arguments=len(self._command.arguments) - 1,
        )
        try:
            with logs.open_streams(rank.local_rank) as stdio:
                rank.pid = await self._around.guard.spawn(
                    request, stdio, lambda returncode: self._on_exit(rank, returncode)
                )
        except (OSError, SpawnError) as error:
            if not self._around.guard.alive:  # which has been reported, with its cause
                return
            raise LaunchError(f"cannot start rank {rank.rank}: {error}", EXIT_BAD_INPUT) from None
        rank.pythons.own_pid = rank.pid
        rank.wrapped.pop(rank.pid, None)  # it spoke early
        self._site.console.event("rank started", rank=rank.rank, pid=rank.pid)
        with contextlib.suppress(psutil.Error):
            rank.watch = LingerWatch(descendants.Process(rank.pid), config.stack_file)
        if rank.signal_received:
            rank.stop(rank.signal_received, self._command.is_python)

    def _configure(self, rank: RankProcess, shares_console: bool) -> RankConfig:
        site, placement = self._site, self.placement
        console = os.fstat(console_fd := self._around.guard.console_fd)
        return RankConfig(
            version=PROTOCOL_VERSION,
            announce_fallback=self._command.is_python and rank.local_rank == 0,
            agent_socket=site.rank_socket,
            stack_file=rank.stack_file,
            crash_file=rank.crash_file,
            job_nonce=f"{self._around.job_nonce}/{placement.attempt}",
            attempt=placement.attempt,
            rank=rank.rank,
            local_rank=rank.local_rank,
            world_size=placement.world_size,
            on_head=placement.node_rank == 0,
            store=(self._store_host, placement.master_port),
            endpoint=self._around.endpoint,
            beat_interval=site.spec.timeouts.beat_interval,
            barrier_timeout=site.spec.timeouts.barrier,
            console=(console_fd, (console.st_dev, console.st_ino)) if shares_console else None,
        )

    def receive(self, route: bytes, message: RankMessage) -> None:
        self._talk.receive(self._ranks[message.local_rank], route, message)

    def perform(self, instruction: instructions.RankInstruction) -> None:
        if isinstance(instruction, instructions.MeasureWork):
            if not self._measuring or self._measuring.done():
                self._measuring = spawn(self._measure(instruction.local_ranks))
            return
        rank = self._ranks[instruction.local_rank]
        match instruction:
            case instructions.NotifyRank(_, number, only_if_caught):
                rank.notify(number, only_if_caught)
            case instructions.SignalRank(_, number, only_if_caught=True):
                rank.notify(number, only_if_caught=True)
            case instructions.SignalRank(_, number):
                self._stopped.set()
                rank.stop(number, self._command.is_python)
            case instructions.Release(_, in_vain):
                self._talk.release(rank, in_vain)
            case instructions.OrderRank(_, order, call):
                self._talk.order(rank, order, call)
            case instructions.TakeStacks():
                if instruction.fatal:
                    self.gpus.note_failure()
                spawn(self._take_stacks(rank, instruction))
            case instructions.Inspect() if rank.watch:
                spawn(self._inspect(rank, rank.watch))
            case instructions.ShowHolders(_, heading) if rank.watch:
                self._site.console.say(f"{heading}\n{rank.watch.describe()}")

    async def answer(self, query: Query, node_id: str) -> NodeAnswer:
        async def stacks(rank: RankProcess) -> Stacks:
            how = instructions.TakeStacks(rank.local_rank)
            ask = partial(self._talk.order, rank, Order.SURVEY)
            return Stacks((rank.rank,), await examination.take_stacks(rank, how, ask))

        if query.verb is Verb.STACKS:
            taken = await asyncio.gather(*(stacks(rank) for rank in self._ranks if not rank.exited))
            return NodeAnswer(query.id, node_id, stacks=fold(taken))
        vitals = (
            examination.take_vitals(
                rank, partial(self._talk.order, rank, Order.SAMPLE), self._site.clock
            )
            for rank in self._ranks
        )
        return NodeAnswer(query.id, node_id, tuple(await asyncio.gather(*vitals)))

    async def _measure(self, local_ranks: tuple[int, ...]) -> None:
        ranks = [self._ranks[each] for each in local_ranks]
        guard = self._around.guard
        loader = None if guard.loaded.is_set() else guard.pid
        for seen in await in_thread(examination.measure_work, ranks, loader):
            if not self._ranks[seen.local_rank].exited:
                self._post(seen)

    async def _take_stacks(self, rank: RankProcess, how: instructions.TakeStacks) -> None:
        threads = await examination.take_stacks(
            rank, how, lambda: self._talk.order(rank, Order.SURVEY)
        )
        if not rank.exited:
            self._post(events.StacksTaken(rank.local_rank, threads))

    async def _inspect(self, rank: RankProcess, watch: LingerWatch) -> None:
        hold, inert = await in_thread(watch.look, rank.own_threads)
        if not rank.exited:
            self._post(events.LingerSeen(rank.local_rank, hold, inert))

    def _look_at_ranks(self, silent_for: float) -> None:
        now = self._site.clock()
        for rank in self._ranks:
            if rank.pid and not rank.exited and now - rank.last_beat > silent_for:
                states = set(map(procfs.state, rank.pids))
                self._post(events.RankSeen(rank.local_rank, *(each in states for each in "TDt")))

    def _on_exit(self, rank: RankProcess, returncode: int | None) -> None:
        if any(map(descendants.is_alive, rank.stopping)):
            # A shell dies of the signal at once. The script beneath it still gets its full time.
            asyncio.get_running_loop().call_later(WRAPPED_POLL, self._on_exit, rank, returncode)
        else:
            self._report_exit(rank, returncode)

    def _report_exit(self, rank: RankProcess, returncode: int | None) -> None:
        rank.exited = True
        self._site.console.event("rank reaped", rank=rank.rank, returncode=returncode)
        # Beneath a wrapper, the file may hold the crash of a Python that was forgiven.
        crashed = returncode is not None and exit_code(returncode) > 128
        crash = stack_dumps.of_crash(rank.crash_file) if crashed else None
        memory_kill = self._memory.describe_kill() if returncode else None
        words = None
        if returncode:
            self.gpus.note_failure()
            words = read_last_words(self._around.logs.end_of_stderr(rank.local_rank), returncode)
        if returncode and returncode > 0:
            words = words or rank.pythons.cause_of(returncode, self._site.clock())
        self._post(events.RankExited(rank.local_rank, returncode, crash, memory_kill, words))
