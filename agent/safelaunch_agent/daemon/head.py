"""Runs the coordinator, and carries out what it asks of the sockets, the files and SLURM."""

import asyncio
import gc
import signal
import socket
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

from safelaunch_agent.daemon import job_views
from safelaunch_agent.daemon.allocation_watch import AllocationWatch
from safelaunch_agent.daemon.announcer import Announcer
from safelaunch_agent.daemon.between_attempts import BetweenAttempts
from safelaunch_agent.daemon.ctl_head import CtlOnHead
from safelaunch_agent.daemon.recovery_head import RecoveryHead
from safelaunch_agent.daemon.slow_jobs import SlowJobs
from safelaunch_agent.daemon.stop_signals import StopSignals
from safelaunch_agent.head.coordinator import Coordinator
from safelaunch_agent.head.job_state import Errand
from safelaunch_agent.head.terms import JobTerms
from safelaunch_agent.model import events, instructions
from safelaunch_agent.model.ctl_messages import CtlRequest, JobAnswer, NodeAnswer
from safelaunch_agent.model.events import CoordinatorEvent, HungUp, Signalled, Source
from safelaunch_agent.model.greeting import Greeting, conceal
from safelaunch_agent.model.history import AttemptRecord
from safelaunch_agent.model.incidents import Verdict
from safelaunch_agent.model.job_history import Requeued
from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.model.messages import (
    AgentKilled,
    Downward,
    NodeInfo,
    NodeStatus,
    TurnedAway,
    Upward,
)
from safelaunch_agent.model.notices import Say
from safelaunch_agent.model.signals import stops_job
from safelaunch_agent.model.slowness import NodeTimes
from safelaunch_agent.model.timeouts import POLL, TIME_TO_ANSWER
from safelaunch_agent.model.version import PROTOCOL_VERSION
from safelaunch_agent.model.wording import host_and_port
from safelaunch_agent.net import ip, named_port, newcomers
from safelaunch_agent.net.encryption import HeadKeys
from safelaunch_agent.net.head_socket import HeadSocket
from safelaunch_agent.net.named_port import Greeter
from safelaunch_agent.output import metrics
from safelaunch_agent.output.console import Console
from safelaunch_agent.output.report_file import ReportFile
from safelaunch_agent.probes import tcp_traffic
from safelaunch_agent.recovery.policy import Policy
from safelaunch_agent.system import clock
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import first_of, spawn

DEATH_PROBES = 7
REPORT_PATIENCE = 20.0  # a file system that hangs must not hold the other nodes


class Head:
    def __init__(
        self,
        spec: JobSpec,
        console: Console,
        report: ReportFile,
        stops: StopSignals,
        listener: socket.socket | None,
        keys: HeadKeys,
        beside: str | None,
    ) -> None:
        """`listener` is on the named port. `beside` is the id of this process's node, if any."""
        self.id = uuid.uuid4().hex
        self._spec = spec
        self._console = console
        self._report = report
        self._stops = stops
        self.announcer = Announcer(spec, stops, console.say)
        self._allocation = (
            AllocationWatch(spec, self.announcer, stops, console.say) if spec.slurm_job else None
        )
        self._between = BetweenAttempts(spec, self.announcer.stamp, self.post, console.say)
        self._last_asked_on: tuple[int, int | None] | None = None  # about a preemption
        self._verdict: asyncio.Future[Verdict] = asyncio.Future()
        self._finished = asyncio.Event()
        self._next_tick: asyncio.TimerHandle | None = None
        self._rests_until = 0.0
        self._writing: tuple[Verdict, asyncio.Task[None]] | None = None  # the report
        self._own_ctl: dict[str, Callable[[JobAnswer], None]] = {}

        rendezvous = spec.rendezvous
        # Each round of statuses replaces objects for every node, and those hold no cycles.
        gc.set_threshold(max(gc.get_threshold()[0], 20 * rendezvous.min_nodes))
        self._only_on = ip.loopback_for(rendezvous.host) if rendezvous.loopback_only else None
        self._coordinator = Coordinator(self._terms(listener, keys, beside), clock.now())
        self._state = state = self._coordinator.state
        self._socket = HeadSocket(
            keys,
            state.roster.members,
            state.trusts,
            self._receive,
            console.say,
            self._on_join,
        )
        self.slow = SlowJobs(state, self.announcer, report, console.say, spec.slow_warning)
        self._ctl = CtlOnHead(
            self._coordinator, self._allocation, self.slow, self._send, self._obey
        )
        self._greeter: Greeter | None = None
        if listener and (rendezvous.max_nodes > 1 or not beside):
            self._greeter = self._open_to_nodes(listener, keys)
        self.store_listener: socket.socket | None = None  # for the node beside it
        if beside:
            shares_port = listener and rendezvous.static
            self.store_listener = listener if shares_port else ip.listen(0, self._only_on)
        self._recovery: RecoveryHead | None = None
        if spec.recovery:
            self._recovery = RecoveryHead(
                spec, lambda: self.announcer.bad_nodes, self.post, console.say
            )

    def _terms(
        self, listener: socket.socket | None, keys: HeadKeys, beside: str | None
    ) -> JobTerms:
        spec, rendezvous = self._spec, self._spec.rendezvous
        return JobTerms(
            self.id,
            rendezvous.job_id,
            HOST,
            Policy.of(spec),
            spec.timeouts,
            spec.stop_signals,
            rendezvous.run_id,
            listening_on=host_and_port(HOST, ip.port_of(listener)) if listener else "",
            beside=beside,
            has_node_ranks=rendezvous.node_rank is not None,
            master_addr=rendezvous.local_addr or self._only_on,
            agents=rendezvous.agents,
            tells_layout=bool(spec.per_task and spec.nodes_may_change),
            writes_report=self._report.is_wanted,
            replaces_head=rendezvous.outlives_head,
            is_open=keys.is_open,
        )

    def _open_to_nodes(self, listener: socket.socket, keys: HeadKeys) -> Greeter:
        rendezvous = self._spec.rendezvous
        room = newcomers.room_for(rendezvous.min_nodes, rendezvous.agents or rendezvous.max_nodes)
        port = self._socket.listen(self._only_on, room)
        tcp_traffic.served_ports.add(port)
        greeting = Greeting(
            PROTOCOL_VERSION,
            conceal(rendezvous.job_id, self.id),
            self.id,
            port,
            secured=not keys.is_open,
            sealed_secret=keys.sealed_secret,
            public_key=keys.public_key,
        )
        greeter = Greeter(listener, greeting, self._socket.is_crowded)
        greeter.open()
        return greeter

    @property
    def attempts(self) -> list[AttemptRecord]:
        return self._state.history.attempts

    @property
    def has_verdict(self) -> bool:
        return self._state.conclusion is not None

    async def run(self) -> Verdict:
        """Until every node has heard the verdict."""
        spec, timing, updates = self._spec, None, None
        self.announcer.note_start()
        if self._allocation:
            timing = spawn(self._allocation.warn_in_time(self.post, self._is_stopping))
        if spec.metrics_file:
            run = spec.slurm_job.id if spec.slurm_job else self.id[:8]
            read = partial(job_views.for_metrics, self._coordinator, self.slow)
            path, say = Path(spec.metrics_file), self._console.say
            updates = spawn(metrics.keep_up_to_date(path, run, read, self._finished, say))
        verdict = await asyncio.shield(self._verdict)
        self._finished.set()
        if timing:
            timing.cancel()
        if self._writing:
            await first_of(asyncio.shield(self._writing[1]), self._stops.soon_after_late())
        if self._recovery:
            await self._recovery.end_step(self._state.roster.all_left_in_order, self._stops)
        if updates:
            await first_of(updates, asyncio.sleep(metrics.INTERVAL))
        return verdict

    async def announce_end(self, verdict: Verdict) -> None:
        """Our own requeue has been announced before it was asked for."""
        if verdict.wants_requeue:
            return
        if (
            self._allocation
            and verdict.root_cause
            and (why := await self._allocation.others_requeue())
        ):
            self._console.say(f"the job is requeued: {why}")
            self.announcer.note_requeue(why, verdict)
            self.announcer.record(Requeued(why))
        else:
            self.announcer.note_end(verdict)

    def close(self) -> None:
        if self._next_tick:
            self._next_tick.cancel()
        self._between.close()
        self._release_ports()
        self._socket.close()

    # Events in

    def tick(self) -> None:
        if self._next_tick:
            self._next_tick.cancel()
            self._next_tick = None
        began = time.monotonic()
        orders = self._coordinator.handle(events.Tick(), clock.now())
        took = time.monotonic() - began
        self._rests_until = began + self._state.roster.pace.rest_after_tick(took)
        if self._allocation:
            self._allocation.note_signals(self._state.signals.for_ranks)
        self._carry_out(orders)

    def post(self, event: CoordinatorEvent) -> None:
        state, was_stopping = self._state, self._is_stopping()
        self._carry_out(self._coordinator.handle(event, clock.now()))
        awaits_requeue = state.conclusion and state.conclusion.awaits is Errand.REQUEUE
        if awaits_requeue and state.signals.stop and not was_stopping:  # as on another node
            self._stops.hear(Signalled(state.signals.stop, Source.HEAD), has_verdict=True)
        if not self.has_verdict:
            self._look_into(event)
        if self._coordinator.has_news and not self._next_tick:
            rest = max(self._rests_until - time.monotonic(), 0)
            self._next_tick = asyncio.get_running_loop().call_later(rest, self.tick)

    def connect_ctl(
        self, sender: str, on_answer: Callable[[JobAnswer], None]
    ) -> Callable[[Upward], None]:
        """For `safelaunch-ctl`, in a process that has no node to pass its requests on."""
        self._own_ctl[sender] = on_answer
        return self._receive

    def _receive(self, message: Upward | HungUp) -> None:
        if isinstance(message, CtlRequest | NodeAnswer):
            self._ctl.receive(message)
        elif isinstance(message, NodeTimes):
            self.slow.hear(message)
        elif not isinstance(message, TurnedAway):
            self.post(message)

    def _on_join(self, node: NodeInfo) -> None:
        self._console.event("node joined", node=node.host)
        if self._recovery and not self.has_verdict:
            self._recovery.note_join()

    def _obey(self, event: Signalled | events.Fault) -> None:
        if isinstance(event, Signalled) and stops_job(event, self._spec.stop_signals):
            self._stops.hear(event, self.has_verdict)
        self.post(event)

    def _look_into(self, event: CoordinatorEvent) -> None:
        match event:
            case NodeStatus(stop_signal=signal.SIGTERM) | Signalled(signal.SIGTERM):
                self._ask_about_preemption()
            case AgentKilled(node_id) | HungUp(node_id, False):
                member = self._state.roster.members.get(node_id)
                if member and member.node.held_port and self._state.trusts(node_id):
                    spawn(self._look_for_death(member.node))
                if member and self._recovery:
                    self._recovery.note_hang_up()

    async def _look_for_death(self, node: NodeInfo) -> None:
        """A closed port proves that the agent is dead, which spares the job its lease."""
        for count in range(DEATH_PROBES):  # its store may outlive the agent for a moment
            await asyncio.sleep(POLL * 2**count)
            error = await named_port.try_connecting(node.address or "127.0.0.1", node.held_port)
            if isinstance(error, ConnectionRefusedError):
                self.post(HungUp(node.id, refused=True))
                return

    def _ask_about_preemption(self) -> None:
        """Not for every node, since SLURM signals them all.

        It asks for the first that leaves an attempt, and again when the whole job stops.
        """
        occasion = self._state.attempt_number, self._state.signals.stop
        if self._allocation and occasion != self._last_asked_on:
            self._last_asked_on = occasion
            is_slurms_grace = self._spec.timeouts.after_term is not None  # or --shutdown-timeout's
            self._allocation.look_for_preemption(self.post if is_slurms_grace else None)

    def _is_stopping(self) -> bool:
        """For good, on a signal."""
        return self._state.signals.stop is not None

    # Instructions out

    def _carry_out(self, orders: list[instructions.CoordinatorInstruction]) -> None:
        greeter = self._greeter if self._spec.rendezvous.static else None  # it shares its port
        for instruction in orders:
            match instruction:
                case instructions.SendDirective():
                    self._socket.send(instruction.node_id, instruction.directive)
                case Say():
                    self._console.say(instruction)
                case instructions.LendPort() if greeter:
                    greeter.make_way_for_store()
                case instructions.ReclaimPort() if greeter:
                    greeter.open()
                case instructions.ReleasePorts():
                    self._between.close()
                    self._release_ports()
                case instructions.SettleRequeue(verdict):
                    spawn(self._settle_requeue(verdict))
                case instructions.WriteReport(verdict) if self._report.is_wanted:
                    spawn(self._report_in_time(verdict))
                case instructions.Announce(event):
                    self.announcer.announce(event)
                case instructions.AddToHistory(entry):
                    self.announcer.record(entry)
                case instructions.LookForCheckpoints():
                    self._between.look_for_checkpoints()
                case instructions.PrepareRestart():
                    self._between.prepare(instruction)
                case instructions.AskSlurm() if self._recovery:
                    self._recovery.ask_slurm()
                case instructions.Exit(verdict) if not self._verdict.done():
                    self._verdict.set_result(verdict)

    def _send(self, node_id: str, message: Downward) -> None:
        if isinstance(message, JobAnswer) and node_id in self._own_ctl:
            self._own_ctl[node_id](message)
        else:
            self._socket.send(node_id, message)

    async def _settle_requeue(self, verdict: Verdict) -> None:
        assert self._allocation
        verdict = await self._allocation.judge(verdict)
        if verdict.wants_requeue:
            if self._report.is_wanted:  # first, since a requeue may be the end of this process
                await asyncio.wait([self._write_report(verdict)], timeout=TIME_TO_ANSWER)
            verdict = await self._allocation.requeue(verdict)
        self.post(events.RequeueSettled(verdict))

    async def _report_in_time(self, verdict: Verdict) -> None:
        written = asyncio.wait([self._write_report(verdict)], timeout=REPORT_PATIENCE)
        await first_of(written, self._stops.soon_after_late())
        self.post(events.ReportWritten())

    def _write_report(self, verdict: Verdict) -> asyncio.Task[None]:
        """Once for each verdict, and in order."""

        async def write(earlier: asyncio.Task[None] | None) -> None:
            if earlier:
                await earlier
            await self._report.write(self.id, verdict, self.attempts, whole_job=True)

        if not self._writing or self._writing[0] != verdict:
            self._writing = verdict, spawn(write(self._writing[1] if self._writing else None))
        return self._writing[1]

    def _release_ports(self) -> None:
        if self._greeter:
            self._greeter.close()
            self._greeter = None
        if self.store_listener:
            self.store_listener.close()
