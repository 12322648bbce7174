"""Runs the coordinator, and gives it its hands: the control socket, the door and the store."""

import asyncio
import contextlib
import socket
import subprocess
from collections.abc import AsyncIterator

import zmq
import zmq.asyncio

from safelaunch_agent.diagnosis.hang_watch import HangWatch
from safelaunch_agent.diagnosis.root_cause import root_cause
from safelaunch_agent.protocol.coordinator import Coordinator, Job
from safelaunch_agent.protocol.events import CoordinatorEvent, Fault, HungUp, StoreExited, Tick
from safelaunch_agent.protocol.incidents import Incident
from safelaunch_agent.protocol.instructions import (
    CloseStore,
    Exit,
    OpenStore,
    ReleasePorts,
    Say,
    SendDirective,
    WriteReport,
)
from safelaunch_agent.protocol.messages import (
    PROTOCOL_VERSION,
    Greeting,
    LastWords,
    NodeInfo,
    NodeStatus,
)
from safelaunch_agent.protocol.timeouts import IMPATIENT_SILENCE
from safelaunch_agent.protocol.wording import describe_end, host_and_port
from safelaunch_agent.runtime import linux, network, report_file
from safelaunch_agent.runtime.channel import Channel, tcp_address
from safelaunch_agent.runtime.door import Door
from safelaunch_agent.runtime.site import Site
from safelaunch_agent.runtime.tasks import in_thread, spawn
from safelaunch_agent.runtime.uplink import IN_PROCESS


class Head:
    def __init__(
        self, site: Site, info: NodeInfo, listener: socket.socket | None, lifeline_fd: int
    ) -> None:
        self._site = site
        self._lifeline_fd = lifeline_fd
        self.finished = asyncio.Event()
        rendezvous = site.spec.rendezvous
        only_on = network.loopback_for(rendezvous.host) if rendezvous.loopback_only else None

        self._channel: Channel[NodeStatus | LastWords] = Channel(
            site.context, zmq.ROUTER, NodeStatus | LastWords
        )
        self._channel.socket.bind(IN_PROCESS)
        self._routes: dict[str, bytes] = {}
        self._connections: dict[object, str] = {}
        self._door: Door | None = None
        if listener and rendezvous.max_nodes > 1:
            self._open_door(listener, info, only_on)

        self._shares_port = rendezvous.static
        shared = listener if rendezvous.static else None
        self._store_listener = shared or network.listen(0, only_on)
        self._store: subprocess.Popen[bytes] | None = None

        job = Job(
            info,
            site.spec.timeouts,
            rendezvous.run_id,
            listening_on=host_and_port(info.host, network.port_of(listener)) if listener else "",
            store_port=network.port_of(self._store_listener),
            master_addr=rendezvous.local_addr or only_on,
            max_restarts=site.spec.max_restarts,
        )
        self._coordinator = Coordinator(job, root_cause, HangWatch, site.clock())
        self._tick_is_due = False
        disconnects = self._channel.watch(zmq.EVENT_DISCONNECTED)
        self._tasks = [spawn(self._receive()), spawn(self._notice_hang_ups(disconnects))]

    def _open_door(self, listener: socket.socket, info: NodeInfo, only_on: str | None) -> None:
        control = self._channel.socket
        if only_on:
            control.ipv6 = ":" in only_on
        control.bind(tcp_address(only_on or "*", 0))
        control_port = int(control.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        greeting = Greeting(PROTOCOL_VERSION, info.job_id, info.id, info.host, control_port)
        self._door = Door(listener, greeting)
        self._door.open()

    def tick(self) -> None:
        self._tick_is_due = False
        self._handle(Tick())

    def give_up(self, reason: Incident) -> None:
        self._record(Fault(reason))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._release_ports()
        self._channel.close(flush=True)

    async def _receive(self) -> None:
        async for route, message in self._channel.messages():
            if isinstance(message, NodeStatus):
                if message.node.id not in self._routes:
                    self._site.console.event("node joined", node=message.node.host)
                self._routes[message.node.id] = route.bytes
                with contextlib.suppress(zmq.ZMQError):  # the head's own node has no descriptor
                    self._connections[route.get(zmq.SRCFD)] = message.node.id
            self._record(message)

    async def _notice_hang_ups(self, descriptors: AsyncIterator[int]) -> None:
        async for descriptor in descriptors:
            if node_id := self._connections.pop(descriptor, None):
                self._record(HungUp(node_id))

    def _record(self, event: CoordinatorEvent) -> None:
        self._handle(event)
        if self._coordinator.has_news and not self._tick_is_due:
            self._tick_is_due = True
            asyncio.get_running_loop().call_soon(self.tick)

    def _handle(self, event: CoordinatorEvent) -> None:
        for instruction in self._coordinator.handle(event, self._site.clock()):
            match instruction:
                case SendDirective(node_id, directive):
                    self._channel.send(directive, self._routes[node_id])
                case Say(text):
                    self._site.console.say(text)
                case OpenStore():
                    self._open_store()
                case CloseStore():
                    if self._store:
                        self._store.kill()  # it holds nothing that needs saving
                case ReleasePorts():
                    self._release_ports()
                case WriteReport(verdict):
                    attempts = self._coordinator.history.attempts
                    report_file.write(self._site, verdict, attempts, whole_job=True)
                case Exit():
                    self.finished.set()

    def _open_store(self) -> None:
        """The ranks start at the same moment, and wait in the backlog while it imports torch."""
        if self._door and self._shares_port:
            self._door.make_way_for_store()
        descriptors = (self._store_listener.fileno(), self._lifeline_fd)
        patience = self._site.spec.timeouts.longest_shutdown + IMPATIENT_SILENCE
        self._store = linux.start_helper(
            "safelaunch_agent.runtime.store_process",
            [*descriptors, patience],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
        )
        self._site.helpers.add(self._store.pid)
        self._site.console.event("store opened", pid=self._store.pid)
        spawn(self._await_store(self._store))

    async def _await_store(self, store: "subprocess.Popen[bytes]") -> None:
        returncode = await in_thread(store.wait)
        self._store = None
        self._site.helpers.discard(store.pid)
        self._site.console.event("store closed")
        if self._door and self._shares_port:
            self._door.open()
        self._record(StoreExited(describe_end(returncode)))

    def _release_ports(self) -> None:
        if self._door:
            self._door.close()
            self._door = None
        self._store_listener.close()
