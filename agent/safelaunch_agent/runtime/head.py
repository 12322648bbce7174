"""Runs the coordinator, and gives it its hands: the switchboard, the door and the store."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable

from safelaunch_agent.diagnosis.hang_watch import HangWatch
from safelaunch_agent.diagnosis.root_cause import root_cause
from safelaunch_agent.protocol import instructions
from safelaunch_agent.protocol.control import NodeAnswer, Request, Verb
from safelaunch_agent.protocol.coordinator import Coordinator
from safelaunch_agent.protocol.events import (
    CoordinatorEvent,
    Fault,
    HungUp,
    NodeEvent,
    Notified,
    Signalled,
    Source,
    StoreExited,
    Tick,
)
from safelaunch_agent.protocol.incidents import Cause, Incident
from safelaunch_agent.protocol.job_state import Job
from safelaunch_agent.protocol.messages import (
    PROTOCOL_VERSION,
    Greeting,
    NodeInfo,
    TurnedAway,
    Upward,
)
from safelaunch_agent.protocol.wording import host_and_port
from safelaunch_agent.runtime import metrics, network, report_file
from safelaunch_agent.runtime.door import Door
from safelaunch_agent.runtime.guard import Guard
from safelaunch_agent.runtime.inspector import Inspector
from safelaunch_agent.runtime.site import Site
from safelaunch_agent.runtime.store import Store
from safelaunch_agent.runtime.switchboard import Switchboard
from safelaunch_agent.runtime.tasks import first_of, spawn

REST_PER_WORK = 4  # a tick goes through every node, so in a burst it must leave time to read


class Head:
    def __init__(
        self,
        site: Site,
        info: NodeInfo,
        listener: socket.socket | None,
        guard: Guard,
        post: Callable[[NodeEvent], None],
    ) -> None:
        self._site = site
        self._post = post
        self._finished = asyncio.Event()
        rendezvous = site.spec.rendezvous
        only_on = network.loopback_for(rendezvous.host) if rendezvous.loopback_only else None
        self._shares_port = rendezvous.static
        self._store_listener = (listener if rendezvous.static else None) or network.listen(
            0, only_on
        )
        self._store = Store(site, guard, self._store_listener, self._on_store_end)

        job = Job(
            info,
            site.spec.timeouts,
            rendezvous.run_id,
            listening_on=host_and_port(info.host, network.port_of(listener)) if listener else "",
            store_port=network.port_of(self._store_listener),
            master_addr=rendezvous.local_addr or only_on,
            max_restarts=site.spec.max_restarts,
            check=site.spec.check,
        )
        self._coordinator = Coordinator(job, root_cause, HangWatch, site.clock())
        self._next_tick: asyncio.TimerHandle | None = None
        self._rests_until = 0.0

        self._switchboard = Switchboard(site, self._receive, self._coordinator.state.roster.members)
        self._inspector = Inspector(site, self._coordinator, self._switchboard.send, self._obey)
        self._metrics = (
            spawn(metrics.keep_up_to_date(site, self._coordinator, self._finished))
            if site.spec.metrics_file
            else None
        )
        self._door: Door | None = None
        if listener and rendezvous.max_nodes > 1:
            port, secured = self._switchboard.listen(only_on), site.keys is not None
            self._door = Door(
                listener, Greeting(PROTOCOL_VERSION, info.job_id, info.id, info.host, port, secured)
            )
            self._door.open()

    def tick(self) -> None:
        if self._next_tick:
            self._next_tick.cancel()
            self._next_tick = None
        self._store.check()
        began = time.monotonic()
        orders = self._coordinator.handle(Tick(), self._site.clock())
        self._rests_until = began + min((1 + REST_PER_WORK) * (time.monotonic() - began), 0.25)
        self._carry_out(orders)

    async def wait_until_finished(self) -> None:
        await self._finished.wait()
        if self._metrics:
            await first_of(self._metrics, asyncio.sleep(metrics.INTERVAL))

    def give_up(self, reason: Incident) -> None:
        self._record(Fault(reason))

    def close(self) -> None:
        if self._next_tick:
            self._next_tick.cancel()
        self._release_ports()
        self._switchboard.close()

    def _receive(self, message: Upward | HungUp) -> None:
        if isinstance(message, Request | NodeAnswer):
            self._inspector.receive(message)
        elif not isinstance(message, TurnedAway):
            self._record(message)

    def _obey(self, request: Request) -> None:
        if request.verb is Verb.RESTART:
            self.give_up(
                Incident(Cause.RESTART_REQUESTED, self._site.host, "a restart was asked for")
            )
        elif request.verb is Verb.STOP:
            self._post(Signalled(signal.SIGTERM, Source.CONTROL))
        elif request.signal in self._site.spec.stop_signals:
            self._post(Signalled(request.signal, Source.CONTROL))
        elif request.signal in signal.valid_signals():
            self._post(Notified(request.signal, Source.CONTROL))

    def _record(self, event: CoordinatorEvent) -> None:
        self._carry_out(self._coordinator.handle(event, self._site.clock()))
        if self._coordinator.state.has_news and not self._next_tick:
            rest = max(self._rests_until - time.monotonic(), 0)
            self._next_tick = asyncio.get_running_loop().call_later(rest, self.tick)

    def _carry_out(self, orders: list[instructions.CoordinatorInstruction]) -> None:
        for instruction in orders:
            match instruction:
                case instructions.SendDirective():
                    self._switchboard.send(instruction.node_id, instruction.directive)
                case instructions.Say(text):
                    self._site.console.say(text)
                case instructions.OpenStore():
                    if self._door and self._shares_port:
                        self._door.make_way_for_store()
                    self._store.open()
                case instructions.CloseStore():
                    self._store.close()
                case instructions.ReleasePorts():
                    self._release_ports()
                case instructions.WriteReport(verdict):
                    attempts = self._coordinator.history.attempts
                    report_file.write(self._site, verdict, attempts, whole_job=True)
                case instructions.Exit():
                    self._finished.set()

    def _on_store_end(self, how: str) -> None:
        if self._door and self._shares_port:
            self._door.open()
        self._record(StoreExited(how))

    def _release_ports(self) -> None:
        if self._door:
            self._door.close()
            self._door = None
        self._store.dismiss_standby()
        self._store_listener.close()
