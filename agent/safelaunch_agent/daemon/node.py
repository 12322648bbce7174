"""Runs a node's state machine, and carries out what it asks of the ranks and the store."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from safelaunch_agent.daemon.attempt import Attempt
from safelaunch_agent.daemon.ctl_answers import CtlAnswers
from safelaunch_agent.daemon.facts_keeper import FactsKeeper
from safelaunch_agent.daemon.health_checks import SpareCheck
from safelaunch_agent.daemon.joining import Joined
from safelaunch_agent.daemon.rank_socket import RankSocket
from safelaunch_agent.daemon.rank_starter import RankStarter
from safelaunch_agent.model import instructions
from safelaunch_agent.model.events import NodeEvent, RankSaid, Swept, Tick
from safelaunch_agent.model.incidents import Verdict
from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.model.messages import Directive, Placement
from safelaunch_agent.model.notices import Say
from safelaunch_agent.model.rank_messages import Returned, ScriptError
from safelaunch_agent.model.slowness import NodeTimes
from safelaunch_agent.model.time_use import TimeSlice
from safelaunch_agent.node.node import Node
from safelaunch_agent.output.console import Console
from safelaunch_agent.output.logs import Logs
from safelaunch_agent.process.guard import Guard
from safelaunch_agent.process.guard_messages import StillHere
from safelaunch_agent.process.rank_process import RankProcess, new_ranks
from safelaunch_agent.process.store import Store
from safelaunch_agent.process.sweep import sweep
from safelaunch_agent.system import clock
from safelaunch_agent.system.tasks import spawn


class NodeLoop:
    def __init__(
        self,
        spec: JobSpec,
        guard: Guard,
        console: Console,
        logs: Logs,
        folder: Path,
        ranks_descriptor_limit: int,
    ) -> None:
        self._spec = spec
        self._guard = guard
        self._console = console
        self._logs = logs
        self._folder = folder
        self._rank_socket = RankSocket(folder, spec.timeouts.beat_interval, console, self.post)
        self._spare_check = SpareCheck(spec, console.say, self.post)
        self.starter = RankStarter(
            spec, guard, logs, console, self._rank_socket.path, ranks_descriptor_limit
        )
        self.facts = FactsKeeper(spec)
        self._has_heard_head = False
        self.verdict: asyncio.Future[Verdict] = asyncio.Future()
        self._events: list[NodeEvent] = []  # they keep until the node has joined
        self._flush_is_due = False
        self._attempt: Attempt | None = None
        self._store: Store | None = None  # if it may have to host one
        self._sweeping: asyncio.Task[None] | None = None
        self._watches: list[asyncio.Task[None]] = []  # over the attempt's time and links
        self.machine: Node | None = None  # once it has joined, as are the next two
        self._joined: Joined
        self._on_heads_loss: Callable[[float], None]

    @property
    def ranks(self) -> Sequence[RankProcess]:
        return self._attempt.ranks if self._attempt else ()

    @property
    def answers(self) -> CtlAnswers | None:
        return self._attempt.answers if self._attempt else None

    def begin(self, joined: Joined, on_heads_loss: Callable[[float], None]) -> None:
        """`on_heads_loss` is told for how long the head has been silent."""
        spec, self._joined, self._on_heads_loss = self._spec, joined, on_heads_loss
        if joined.head_address:
            self._guard.send(joined.head_address)
        if listener := joined.store_listener:
            self._store = Store(self._guard, listener, spec.timeouts, self._console, self.post)
        terms = spec.timeouts, spec.stop_signals, clock.now(), bool(spec.recovery)
        self.machine = Node(joined.info, joined.head_name, *terms)
        self.post(Tick())

    def post(self, event: NodeEvent) -> None:
        if isinstance(event, RankSaid) and isinstance(event.report, TimeSlice) and self._attempt:
            self._attempt.timing.hear(self.ranks[event.local_rank], event.report)
            return  # slowness changes nothing in a job, so its state machine never hears of it
        if isinstance(event, RankSaid) and isinstance(event.report, Returned):
            self._note_error(event.local_rank, event.report.error)
        self._has_heard_head |= isinstance(event, Directive)
        self._events.append(event)
        if not self._flush_is_due:
            self._flush_is_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def close(self) -> None:
        self._spare_check.cancel()
        self._rank_socket.close()

    def _note_error(self, local_rank: int, error: ScriptError | None) -> None:
        """The rank cannot exit before our next reply, so it still holds all that it has taken."""
        if error and self._attempt:
            self._attempt.shortages.note_failure(self._attempt.ranks[local_rank], error)
        if error and self._store:
            self._store.look_for_shortage()

    def _flush(self) -> None:
        self._flush_is_due = False
        if self.machine is None or self.verdict.done():
            return
        events, self._events = self._events, []
        for instruction in self.machine.handle(events, clock.now()):
            self._carry_out(instruction)
        if self.machine.has_lost_head:
            self._on_heads_loss(self.machine.head.silence(clock.now()))

    def _carry_out(self, instruction: instructions.NodeInstruction) -> None:
        match instruction:
            case instructions.SendStatus(status):
                self._joined.to_head.send(self.facts.add_news(status, self._has_heard_head))
            case Say():
                self._console.say(instruction)
            case instructions.OpenStore():
                assert self._store
                self._store.open()
            case instructions.CloseStore() | instructions.KillStore():
                assert self._store
                self._store.close()
            case instructions.StartRanks(placement):
                self._start_attempt(placement)
            case instructions.Sweep():
                if self._sweeping:
                    self._sweeping.cancel()
                self._sweeping = spawn(self._sweep(instruction))
            case instructions.RenewLease(reading, confirmed, length):
                self._guard.renew_lease(StillHere(reading, confirmed, length))
            case instructions.CheckSpare():
                self._spare_check.begin()
                spawn(self.facts.gather())
            case instructions.Exit(verdict):
                self.verdict.set_result(verdict)
            case _:
                assert self._attempt
                self._attempt.perform(instruction)

    def _start_attempt(self, placement: Placement) -> None:
        spec, joined = self._spec, self._joined
        self._spare_check.cancel()  # it would take the ranks for strangers on its GPUs
        ranks = new_ranks(spec.ranks, placement.first_rank, self._folder / "stacks")
        self._rank_socket.begin_attempt(placement.attempt, ranks)
        self._attempt = Attempt(
            spec, ranks, self._guard, self._rank_socket, self._logs, self._console, self.post
        )
        start = partial(self.starter.start, placement, joined.head_id, joined.endpoint)
        spawn(self._attempt.run(start, placement.checking, spec.timeouts, spec.monitor_interval))
        self._watches = [spawn(self.facts.watch_links(ranks))] if placement.nodes > 1 else []
        if spec.slow_warning and not placement.checking:
            node = NodeTimes(joined.info.id, joined.info.host, (), attempt=placement.attempt)
            timing = self._attempt.timing.keep_reporting(node, spec.instrument, joined.to_head.send)
            self._watches.append(spawn(timing))

    async def _sweep(self, how: instructions.Sweep) -> None:
        assert self._attempt
        for watch in self._watches:
            watch.cancel()
        timeout = self._spec.timeouts.exit
        await sweep(self._guard, how, timeout, self._logs.are_held_up, self._console.say)
        gpus = await self._attempt.gpus.conclude()
        left = () if how.spare_workers else await self._attempt.find_left_in_shm()
        shortages = await self._attempt.shortages.conclude()
        if self._store and self._store.shortage:
            shortages += (self._store.shortage,)
        await self.facts.conclude_attempt()
        self._console.event("node clear")
        self._sweeping = None
        self.post(Swept(gpus, left, shortages))
