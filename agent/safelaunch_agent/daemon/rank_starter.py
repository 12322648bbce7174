"""Has the guard start a node's ranks, each with its command, variables and streams."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Sequence
from functools import partial

import psutil
from msgspec.structs import replace

from safelaunch_agent.model.incidents import EXIT_BAD_INPUT
from safelaunch_agent.model.job_spec import Check, JobSpec
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.messages import Placement
from safelaunch_agent.model.rank_messages import RankConfig
from safelaunch_agent.model.version import PROTOCOL_VERSION
from safelaunch_agent.net import own_name
from safelaunch_agent.output.console import Console
from safelaunch_agent.output.logs import Logs
from safelaunch_agent.probes.linger import LingerWatch
from safelaunch_agent.probes.stack_dumps import STACK_SIGNAL
from safelaunch_agent.process import environment
from safelaunch_agent.process.guard import Guard, SpawnError
from safelaunch_agent.process.guard_messages import Spawn
from safelaunch_agent.process.rank_process import RankProcess
from safelaunch_agent.system.tasks import first_of, in_thread

OnExit = Callable[[RankProcess, int | None], None]


class RankStarter:
    def __init__(
        self,
        spec: JobSpec,
        guard: Guard,
        logs: Logs,
        console: Console,
        agent_socket: str,
        descriptor_limit: int,
    ) -> None:
        self._spec = spec
        self._guard = guard
        self._logs = logs
        self._console = console
        self._agent_socket = agent_socket
        self._descriptor_limit = descriptor_limit  # as we inherited it
        self.variables: dict[str, str] = {}  # more, for every rank

    async def start(
        self,
        placement: Placement,
        job_id: str,
        endpoint: tuple[str, int] | None,
        ranks: Sequence[RankProcess],
        stopped: asyncio.Event,
        on_exit: OnExit,
    ) -> None:
        """Once the ranks are `stopped`, it starts no more."""
        spec, rendezvous = self._spec, self._spec.rendezvous
        if rendezvous.static:  # each node keeps the name by which it was told to reach the head
            port = rendezvous.ports[0] or placement.master_port
            placement = replace(placement, master_addr=rendezvous.host, master_port=port)
        command = environment.check_command(spec) if placement.checking else spec.command
        script = command.script
        if script and not await first_of(in_thread(os.path.exists, script), stopped.wait()):
            raise LaunchError(f"{script} does not exist here; check the path")
        shared = self.variables | await own_name.remedies(placement)
        variables = [
            environment.torchrun_variables(spec, placement, rank.local_rank) | shared
            for rank in ranks
        ]
        store = shared.get("MASTER_ADDR", placement.master_addr), placement.master_port
        await self._logs.begin_attempt(placement, variables)
        await first_of(self._guard.loaded.wait(), stopped.wait())
        for rank, own in zip(ranks, variables, strict=True):
            if stopped.is_set():
                return
            rank.is_python = command.is_python
            config = self._configure(rank, placement, job_id, store, endpoint)
            if spec.instrument or placement.checking:
                own |= environment.startup_variables(config)
            request = Spawn(
                [os.fsencode(each) for each in environment.argv(command, rank.local_rank)],
                {os.fsencode(name): os.fsencode(value) for name, value in own.items()},
                spec.cpus[rank.local_rank] if spec.cpus else None,
                shares_console=config.console is not None,
                fresh=placement.checking,
                begins_attempt=rank.local_rank == 0,
                is_restart=placement.attempt > int(spec.check is Check.FIRST),
                descriptor_limit=self._descriptor_limit,
                script_arguments=len(command.arguments) - 1,
            )
            await self._spawn(rank, request, on_exit)

    async def _spawn(self, rank: RankProcess, request: Spawn, on_exit: OnExit) -> None:
        try:
            with self._logs.open_streams(rank.local_rank) as stdio:
                rank.pid = await self._guard.spawn(request, stdio, partial(on_exit, rank))
        except (OSError, SpawnError) as error:
            if not self._guard.alive:  # which has been reported, with its cause
                return
            raise LaunchError(f"cannot start rank {rank.rank}: {error}", EXIT_BAD_INPUT) from None
        rank.pythons.own_pid = rank.pid
        rank.wrapped.pop(rank.pid, None)  # it spoke early
        self._console.event("rank started", rank=rank.rank, pid=rank.pid)
        with contextlib.suppress(psutil.Error):
            rank.watch = LingerWatch(psutil.Process(rank.pid), rank.stack_file)
        if rank.signal_received:
            rank.stop(rank.signal_received)

    def _configure(
        self,
        rank: RankProcess,
        placement: Placement,
        job_id: str,
        store: tuple[str, int],
        endpoint: tuple[str, int] | None,
    ) -> RankConfig:
        shares_console = self._spec.instrument and self._logs.hides_stdout(rank.local_rank)
        console = os.fstat(console_fd := self._guard.console_fd)
        per_task = None if placement.checking else self._spec.per_task
        return RankConfig(
            version=PROTOCOL_VERSION,
            announce_fallback=rank.is_python and rank.local_rank == 0,
            agent_socket=self._agent_socket,
            stack_file=rank.stack_file,
            crash_file=rank.crash_file,
            workers_files=rank.workers_files,
            stack_signal=STACK_SIGNAL,
            job_nonce=f"{job_id}/{placement.attempt}",
            attempt=placement.attempt,
            rank=rank.rank,
            local_rank=rank.local_rank,
            world_size=placement.world_size,
            on_head=placement.node_rank == 0,
            store=store,
            endpoint=None if per_task else endpoint,
            tasks_port=per_task.port if per_task else None,
            beat_interval=self._spec.timeouts.beat_interval,
            barrier_timeout=self._spec.timeouts.barrier,
            slow_warning=self._spec.slow_warning,
            console=(console_fd, (console.st_dev, console.st_ino)) if shares_console else None,
        )
