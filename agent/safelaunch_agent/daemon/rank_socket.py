"""Carries messages between the agent and the Pythons in its ranks."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

import zmq

from safelaunch_agent.model.events import NodeEvent, RankEvent, RankSaid, SpeakerLeft
from safelaunch_agent.model.rank_messages import (
    Arrived,
    AsksForStop,
    Beat,
    Evidence,
    Finalizing,
    Hello,
    Initialised,
    Order,
    OrderMessage,
    RankMessage,
    Returned,
)
from safelaunch_agent.net.channel import Channel
from safelaunch_agent.output.console import Console
from safelaunch_agent.probes import process_tree
from safelaunch_agent.probes.sources import Sources
from safelaunch_agent.process.rank_process import Caller, RankProcess
from safelaunch_agent.system import clock
from safelaunch_agent.system.tasks import spawn

WRAPPED_POLL = 0.2
STOP_ORDERS = (Order.CARRY_ON, Order.HOLD_CALLS, Order.STOP_AT_CALL)


class RankSocket:
    def __init__(
        self,
        folder: Path,
        beat_interval: float,
        console: Console,
        post: Callable[[NodeEvent], None],
    ) -> None:
        self.path = str(folder / "ranks")
        self._beat_interval = beat_interval
        self._console = console
        self._post = post
        self._channel: Channel[RankMessage] = Channel(zmq.ROUTER, RankMessage, self._receive)
        self._channel.socket.bind(f"ipc://{self.path}")
        self.begin_attempt(-1, [])

    def begin_attempt(self, attempt: int, ranks: Sequence[RankProcess]) -> None:
        self._attempt, self._ranks, self._sources = attempt, ranks, Sources()

    def close(self) -> None:
        self._channel.close()

    def _receive(self, route: zmq.Frame, message: RankMessage) -> None:
        if message.attempt != self._attempt:
            return
        rank = self._ranks[message.local_rank]
        pid, report = message.pid, message.report
        rank.routes[pid], caller = route.bytes, (pid, message.serial)
        if isinstance(report, Hello | Returned):
            self._forget_the_dead(rank)
        if isinstance(report, Hello) and pid != rank.pid:
            self._watch(rank, pid)
        if isinstance(report, Initialised):
            rank.uses_nccl = report.uses_nccl
        if isinstance(report, Evidence):
            report = self._sources.add_way_out(report)
        events = rank.pythons.hear(pid, report, clock.now())
        python = rank.pythons.alive.get(pid)
        if python and not rank.exited and isinstance(report, AsksForStop):
            rank.question = caller
        elif python and not (rank.exited or rank.at_barrier) and isinstance(report, Arrived):
            rank.at_barrier = caller
            self._console.event("rank arrived", rank=rank.rank)
        elif message.serial:
            earlier = (python and python.earlier_groups) or 0
            self._send(rank, pid, OrderMessage(serial=message.serial, earlier_groups=earlier))
        self._pass_on(rank, events)
        if isinstance(report, Finalizing) and pid not in (rank.pid, *rank.wrapped):
            self._forget(rank, pid)  # it is in a container, where we cannot see it end

    def order(self, rank: RankProcess, order: Order, call: int = 0) -> None:
        """Probes would pile up for a rank that holds the GIL, and be answered all at once."""
        silent = clock.now() - rank.last_beat > 2 * self._beat_interval
        python = rank.pythons.asker if order in STOP_ORDERS else rank.pythons.speaker
        if rank.question and order in STOP_ORDERS:
            caller, rank.question = rank.question, None
            self._reply(rank, caller, order, call)
        elif python and not (silent and order is Order.PROBE):
            self._send(rank, python.pid, OrderMessage(order, call))

    def release(self, rank: RankProcess, in_vain: bool) -> None:
        if caller := rank.at_barrier:
            rank.at_barrier = None
            self._console.event("rank released", rank=rank.rank)
            self._reply(rank, caller, Order.STOP_WAITING if in_vain else None)

    def _reply(self, rank: RankProcess, caller: Caller, order: Order | None, call: int = 0) -> None:
        self._send(rank, caller[0], OrderMessage(order, call, caller[1]))

    def _send(self, rank: RankProcess, pid: int, message: OrderMessage) -> None:
        if route := rank.routes.get(pid):
            self._channel.send(message, route)

    def _pass_on(self, rank: RankProcess, events: list[RankEvent]) -> None:
        for event in events:
            match event:
                case SpeakerLeft():
                    rank.at_barrier = rank.usage = None
                case RankSaid(report=Hello()):
                    rank.usage = None
                case RankSaid(report=Beat(progress=progress)):
                    if progress != rank.progress:
                        rank.progress, rank.progressed_after = progress, rank.last_beat
                    rank.last_beat = clock.now()
                case RankSaid(report=Evidence() | Finalizing() as said, wrapped=False) if (
                    rank.watch
                ):
                    rank.watch.evidence = said if isinstance(said, Evidence) else Evidence()
            if isinstance(event, RankSaid):
                rank.hear(event.report)
            self._post(event)

    def _forget_the_dead(self, rank: RankProcess) -> None:
        for pid, process in list(rank.wrapped.items()):
            if not process_tree.is_alive(process):
                self._forget(rank, pid)

    def _watch(self, rank: RankProcess, pid: int) -> None:
        """The end of a Python beneath the rank is told only to its parent."""
        if pid not in rank.wrapped and (new := process_tree.own(pid)):
            rank.wrapped[pid] = new
            spawn(self._await_end(rank, new))

    async def _await_end(self, rank: RankProcess, process: process_tree.Process) -> None:
        while rank.wrapped.get(process.pid) is process and not rank.exited:
            if not process_tree.is_alive(process):
                self._forget(rank, process.pid)
            await asyncio.sleep(WRAPPED_POLL)

    def _forget(self, rank: RankProcess, pid: int) -> None:
        rank.wrapped.pop(pid, None)
        rank.routes.pop(pid, None)
        self._pass_on(rank, rank.pythons.forget(pid, clock.now()))
