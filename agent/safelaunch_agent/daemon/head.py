"""Runs the coordinator, and carries out what it asks of the sockets and the store."""

import asyncio
import gc
import signal
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from safelaunch_agent.daemon import death_probe, job_views
from safelaunch_agent.daemon.allocation_watch import AllocationWatch
from safelaunch_agent.daemon.announcer import Announcer
from safelaunch_agent.daemon.ctl_head import CtlOnHead
from safelaunch_agent.daemon.recovery_head import RecoveryHead
from safelaunch_agent.daemon.stop_signals import StopSignals
from safelaunch_agent.model import instructions
from safelaunch_agent.model.ctl_messages import CtlRequest, NodeAnswer
from safelaunch_agent.model.events import (
    CoordinatorEvent,
    Fault,
    HungUp,
    NodeEvent,
    ReportWritten,
    RequeueSettled,
    Signalled,
    Source,
    StoreExited,
    StoreSeen,
    Tick,
)
from safelaunch_agent.model.greeting import Greeting, conceal
from safelaunch_agent.model.history import AttemptRecord
from safelaunch_agent.model.incidents import Verdict
from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.model.messages import (
    AgentKilled,
    NodeInfo,
    NodeStatus,
    TurnedAway,
    Upward,
)
from safelaunch_agent.model.notices import Say
from safelaunch_agent.model.version import PROTOCOL_VERSION
from safelaunch_agent.model.wording import host_and_port
from safelaunch_agent.net import ip, newcomers
from safelaunch_agent.net.encryption import HeadKeys
from safelaunch_agent.net.head_socket import HeadSocket
from safelaunch_agent.net.named_port import Greeter
from safelaunch_agent.output import metrics
from safelaunch_agent.output.console import Console
from safelaunch_agent.output.report_file import ReportFile
from safelaunch_agent.probes import tcp_traffic
from safelaunch_agent.process.guard import Guard
from safelaunch_agent.process.store import Store
from safelaunch_agent.protocol.coordinator import Coordinator
from safelaunch_agent.protocol.job_state import JobTerms, RecoveryTerms
from safelaunch_agent.system import clock
from safelaunch_agent.system.tasks import first_of, spawn

REST_PER_WORK = 4  # a tick goes through every node, so in a burst it must leave time to read
LONGEST_REST = 0.25
REPORT_PATIENCE = 20.0  # a file system that hangs must not hold the other nodes
REPORT_BEFORE_REQUEUE = 5.0  # nor use up the time that the allocation has left


class Head:
    def __init__(
        self,
        spec: JobSpec,
        info: NodeInfo,
        listener: socket.socket | None,
        keys: HeadKeys,
        guard: Guard,
        console: Console,
        report: ReportFile,
        allocation: AllocationWatch | None,
        announcer: Announcer,
        stops: StopSignals,
        tell_own_node: Callable[[NodeEvent], None],
    ) -> None:
        """`listener` is on the named port."""
        self._console = console
        self._report = report
        self._announcer = announcer
        self._allocation = allocation
        self._stops = stops
        # Else --shutdown-timeout says how long the ranks have.
        self._grant_grace = self.post if spec.timeouts.after_term is not None else None
        self._last_asked_on: tuple[int, int | None] | None = None
        self._tell_own_node = tell_own_node
        self._finished = asyncio.Event()
        self._next_tick: asyncio.TimerHandle | None = None
        self._rests_until = 0.0
        self._writing: asyncio.Task[None] | None = None
        self._reported: Verdict | None = None

        rendezvous, recovery = spec.rendezvous, spec.recovery
        # Each round of statuses replaces objects for every node, and those hold no cycles.
        gc.set_threshold(max(gc.get_threshold()[0], 20 * rendezvous.min_nodes))
        only_on = ip.loopback_for(rendezvous.host) if rendezvous.loopback_only else None
        self._shares_port = rendezvous.static
        self._store_listener = listener if listener and rendezvous.static else ip.listen(0, only_on)
        self._store = Store(
            guard,
            self._store_listener,
            spec.timeouts,
            console,
            self._on_store_event,
        )
        job = JobTerms(
            info,
            spec.timeouts,
            rendezvous.run_id,
            listening_on=host_and_port(info.host, ip.port_of(listener)) if listener else "",
            store_port=ip.port_of(self._store_listener),
            master_addr=rendezvous.local_addr or only_on,
            max_restarts=spec.max_restarts,
            check=spec.check,
            agents=rendezvous.agents,
            tells_layout=bool(spec.per_task and spec.nodes_may_change),
            writes_report=report.is_wanted,
            replaces_head=rendezvous.outlives_head,
            is_open=keys.is_open,
            may_requeue=bool(allocation and allocation.may_requeue),
            recovery=RecoveryTerms(
                recovery.nodes, recovery.batch_host, recovery.no_requeue, recovery.past
            )
            if recovery
            else None,
        )
        self._coordinator = coordinator = Coordinator(job, clock.now())
        self._socket = HeadSocket(
            keys,
            info.id,
            coordinator.state.roster.members,
            coordinator.state.trusts,
            self._receive,
            console.say,
            lambda node: console.event("node joined", node=node.host),
        )
        self._ctl = CtlOnHead(coordinator, allocation, self._socket.send, self._obey)

        self._metrics: asyncio.Task[None] | None = None
        if spec.metrics_file:
            run = spec.slurm_job.id if spec.slurm_job else info.id[:8]
            path, read = Path(spec.metrics_file), partial(job_views.for_metrics, coordinator)
            updates = metrics.keep_up_to_date(path, run, read, self._finished, console.say)
            self._metrics = spawn(updates)
        self._greeter: Greeter | None = None
        if listener and (rendezvous.max_nodes > 1 or recovery):
            room = newcomers.room_for(info.min_nodes, rendezvous.agents or info.max_nodes)
            port = self._socket.listen(only_on, room)
            tcp_traffic.served_ports.add(port)
            greeting = Greeting(
                PROTOCOL_VERSION,
                conceal(info.job_id, info.id),
                info.id,
                port,
                secured=not keys.is_open,
                sealed_secret=keys.sealed_secret,
                public_key=keys.public_key,
            )
            self._greeter = Greeter(listener, greeting, self._socket.is_crowded)
            self._greeter.open()
        self._recovery = RecoveryHead(spec, self.post, console.say) if recovery else None

    @property
    def attempts(self) -> list[AttemptRecord]:
        return self._coordinator.state.history.attempts

    @property
    def has_verdict(self) -> bool:
        return self._coordinator.state.verdict is not None

    def is_stopping(self) -> bool:
        """For good, on a signal."""
        return self._coordinator.state.stop_signal is not None

    def tick(self) -> None:
        if self._next_tick:
            self._next_tick.cancel()
            self._next_tick = None
        began = time.monotonic()
        orders = self._coordinator.handle(Tick(), clock.now())
        self._rests_until = began + min(
            (1 + REST_PER_WORK) * (time.monotonic() - began),
            LONGEST_REST + self._coordinator.state.pace.evidence_lag / 4,
        )
        self._carry_out(orders)

    def post(self, event: CoordinatorEvent) -> None:
        state, was_stopping = self._coordinator.state, self.is_stopping()
        self._carry_out(self._coordinator.handle(event, clock.now()))
        if state.awaits_requeue and state.stop_signal and not was_stopping:  # on another node
            self._stops.hear(Signalled(state.stop_signal, Source.HEAD), has_verdict=True)
        if state.has_news and not self._next_tick:
            rest = max(self._rests_until - time.monotonic(), 0)
            self._next_tick = asyncio.get_running_loop().call_later(rest, self.tick)

    async def wait_until_finished(self) -> None:
        await self._finished.wait()
        if self._writing:
            await first_of(asyncio.shield(self._writing), self._stops.soon_after_late())
        if self._recovery:
            state = self._coordinator.state
            await self._recovery.end_step(state.all_left_in_order, self._stops)
        if self._metrics:
            await first_of(self._metrics, asyncio.sleep(metrics.INTERVAL))

    def close(self) -> None:
        if self._next_tick:
            self._next_tick.cancel()
        self._release_ports()
        self._socket.close()

    def _receive(self, message: Upward | HungUp) -> None:
        if isinstance(message, CtlRequest | NodeAnswer):
            self._ctl.receive(message)
        elif not isinstance(message, TurnedAway):
            self.post(message)
            self._look_into(message)

    def _look_into(self, message: NodeStatus | AgentKilled | HungUp) -> None:
        if isinstance(message, NodeStatus):
            if self._allocation and message.stop_signal == signal.SIGTERM and not self.has_verdict:
                # Not for every node, since SLURM signals them all: for the first that leaves an
                # attempt, and again when the whole job stops.
                state = self._coordinator.state
                if (occasion := (state.attempt, state.stop_signal)) != self._last_asked_on:
                    self._last_asked_on = occasion
                    self._allocation.look_for_preemption(self._grant_grace)
        elif member := self._coordinator.state.roster.members.get(message.node_id):
            state, node = self._coordinator.state, member.node
            if node.held_port and state.trusts(node.id) and not state.verdict:
                spawn(death_probe.probe(node, self.post))
            if self._recovery:
                self._recovery.note_hang_up()

    def _obey(self, event: Signalled | Fault) -> None:
        if isinstance(event, Fault):
            self.post(event)
        else:
            self._tell_own_node(event)

    def _carry_out(self, orders: list[instructions.CoordinatorInstruction]) -> None:
        for instruction in orders:
            match instruction:
                case instructions.SendDirective():
                    self._socket.send(instruction.node_id, instruction.directive)
                case Say():
                    self._console.say(instruction)
                case instructions.OpenStore():
                    if self._greeter and self._shares_port:
                        self._greeter.make_way_for_store()
                    self._store.open()
                case instructions.CloseStore() | instructions.KillStore():
                    self._store.close()
                case instructions.ReleasePorts():
                    self._release_ports()
                case instructions.SettleRequeue(verdict):
                    spawn(self._settle_requeue(verdict))
                case instructions.WriteReport(verdict) if self._report.is_wanted:
                    spawn(self._report_in_time(verdict))
                case instructions.Announce(event):
                    self._announcer.announce(event)
                case instructions.AddToHistory(entry):
                    self._announcer.record(entry)
                case instructions.LookForCheckpoints() if self._recovery:
                    self._recovery.look_for_checkpoints()
                case instructions.Exit():
                    self._finished.set()

    async def _settle_requeue(self, verdict: Verdict) -> None:
        assert self._allocation
        verdict = await self._allocation.judge(verdict)
        if verdict.wants_requeue:
            if self._report.is_wanted:  # first, since a requeue may be the end of this process
                await asyncio.wait([self._write_report(verdict)], timeout=REPORT_BEFORE_REQUEUE)
            verdict = await self._allocation.requeue(verdict)
        self.post(RequeueSettled(verdict))

    async def _report_in_time(self, verdict: Verdict) -> None:
        written = asyncio.wait([self._write_report(verdict)], timeout=REPORT_PATIENCE)
        await first_of(written, self._stops.soon_after_late())
        self.post(ReportWritten())

    def _write_report(self, verdict: Verdict) -> asyncio.Task[None]:
        """Once for each verdict, and in order."""

        async def write(earlier: asyncio.Task[None] | None) -> None:
            if earlier:
                await earlier
            job_id = self._coordinator.state.job.head.id
            await self._report.write(job_id, verdict, self.attempts, whole_job=True)

        if not self._writing or verdict != self._reported:
            self._reported, self._writing = verdict, spawn(write(self._writing))
        return self._writing

    def _on_store_event(self, event: StoreSeen | StoreExited) -> None:
        if isinstance(event, StoreExited) and self._greeter and self._shares_port:
            self._greeter.open()
        self.post(event)

    def _release_ports(self) -> None:
        if self._greeter:
            self._greeter.close()
            self._greeter = None
        self._store_listener.close()
