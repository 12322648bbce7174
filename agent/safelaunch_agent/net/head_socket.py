"""The head's control socket: who is on which connection, and who is turned away.

A node proves who it is by its id, which nobody else learns. So it may come back on any connection,
and its guard may speak for it.
"""

import contextlib
from collections.abc import Callable, Container

import zmq

from safelaunch_agent.model.events import HungUp
from safelaunch_agent.model.messages import (
    AgentKilled,
    Downward,
    NodeInfo,
    NodeStatus,
    TurnedAway,
    Upward,
)
from safelaunch_agent.model.notices import FIRST_NOTICE, Sayer, warning
from safelaunch_agent.model.wording import printable
from safelaunch_agent.net import encryption, ip, newcomers
from safelaunch_agent.net.channel import Channel, Reader, tcp_address
from safelaunch_agent.net.node_socket import IN_PROCESS
from safelaunch_agent.system import clock

MOST_PER_SECOND = 500  # from one connection; the rest are dropped unread
BAD_HANDSHAKE = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH


class HeadSocket:
    def __init__(
        self,
        keys: encryption.HeadKeys,
        members: Container[str],
        trusts: Callable[[str], bool],
        deliver: Callable[[Upward | HungUp], None],
        say: Sayer,
        on_join: Callable[[NodeInfo], None],
    ) -> None:
        self._keys = keys
        self._say = say
        self._on_join = on_join
        self._deliver = deliver
        self._members = members
        self._trusts = trusts
        self._channel: Channel[Upward] = Channel(zmq.ROUTER, Upward, self._receive, MOST_PER_SECOND)
        self._channel.socket.bind(IN_PROCESS)
        self._channel.watch(zmq.EVENT_LISTENING | newcomers.EVENTS | BAD_HANDSHAKE, self._on_event)
        self._authenticator: Reader | None = None
        self._routes: dict[str, bytes] = {}
        self._connections: dict[object, str] = {}
        self._next_notice = 0.0
        self._listener_fd: int | None = None
        self._newcomers: newcomers.Newcomers  # once it listens

    def listen(self, only_on: str | None, room: int) -> int:
        """`room` is for connections of others than the job's nodes."""
        control = self._channel.socket
        if only_on:
            control.ipv6 = ":" in only_on
        self._authenticator = encryption.secure_server(control, self._keys)
        control.bind(tcp_address(only_on or "*", 0))
        port = int(control.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._newcomers = newcomers.Newcomers(port, room, self._is_of_job)
        return port

    def is_crowded(self) -> bool:
        """With nodes that wait to be let in."""
        return self._listener_fd is not None and ip.is_crowded(self._listener_fd)

    def send(self, node_id: str, message: Downward) -> None:
        if route := self._routes.get(node_id):
            self._channel.send(message, route)

    def close(self) -> None:
        self._channel.close(flush=True)
        if self._authenticator:
            self._authenticator.close()

    def _receive(self, frame: zmq.Frame, message: Upward) -> None:
        if isinstance(message, TurnedAway):
            self._complain(printable(f"{message.host} was turned away: {message.why}"))
            return
        node_id = message.node.id if isinstance(message, NodeStatus) else message.node_id
        if isinstance(message, AgentKilled):
            self._deliver(message)
        elif self._routes.get(node_id) != frame.bytes:
            if isinstance(message, NodeStatus):
                self._connect(frame, message)
        elif isinstance(message, NodeStatus) or node_id in self._members:
            self._deliver(message)

    def _connect(self, frame: zmq.Frame, status: NodeStatus) -> None:
        node = status.node
        is_new, self._routes[node.id] = node.id not in self._routes, frame.bytes
        self._deliver(status)
        if node.id not in self._members:  # it has had its answer
            del self._routes[node.id]
            return
        if is_new:
            self._on_join(node)
        with contextlib.suppress(zmq.ZMQError):  # the node beside the head has no descriptor
            self._connections[frame.get(zmq.SRCFD)] = node.id

    def _is_of_job(self, descriptor: int) -> bool:
        node_id = self._connections.get(descriptor)
        return node_id is not None and node_id in self._members and self._trusts(node_id)

    def _on_event(self, event: int, value: int) -> None:
        """`value` is a descriptor, or why a handshake has failed."""
        if event == zmq.EVENT_LISTENING:
            self._listener_fd = value
        elif event & newcomers.EVENTS:
            self._newcomers.hear(event, value)
            if event == zmq.EVENT_DISCONNECTED and (node_id := self._connections.pop(value, None)):
                self._deliver(HungUp(node_id))
        elif not self._keys.is_open:
            self._complain(
                "a connection was turned away, most likely for a wrong or missing secret"
            )

    def _complain(self, text: str) -> None:
        if (now := clock.now()) >= self._next_notice:
            self._next_notice = now + FIRST_NOTICE
            self._say(warning(text))
