"""The head's control socket: who is on which connection, and who is turned away."""

import contextlib
from collections.abc import Callable, Container

import zmq

from safelaunch_agent.model.ctl_messages import CtlRequest, NodeAnswer
from safelaunch_agent.model.events import HungUp
from safelaunch_agent.model.messages import Downward, NodeInfo, NodeStatus, TurnedAway, Upward
from safelaunch_agent.model.wording import printable
from safelaunch_agent.net import encryption, ip
from safelaunch_agent.net.channel import Channel, Reader, tcp_address
from safelaunch_agent.net.node_socket import IN_PROCESS
from safelaunch_agent.system import clock

MOST_PER_SECOND = 500  # from one connection; the rest are dropped unread
NOTICE_GAP = 10.0
BAD_HANDSHAKE = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH


class HeadSocket:
    def __init__(
        self,
        keys: encryption.Keys | None,
        members: Container[str],
        deliver: Callable[[Upward | HungUp], None],
        say: Callable[[str], None],
        on_join: Callable[[NodeInfo], None],
    ) -> None:
        self._keys = keys
        self._say = say
        self._on_join = on_join
        self._deliver = deliver
        self._members = members
        self._channel: Channel[Upward] = Channel(zmq.ROUTER, Upward, self._receive, MOST_PER_SECOND)
        self._channel.socket.bind(IN_PROCESS)
        self._channel.watch(
            zmq.EVENT_LISTENING | zmq.EVENT_DISCONNECTED | BAD_HANDSHAKE, self._on_event
        )
        self._authenticator: Reader | None = None
        self._routes: dict[str, bytes] = {}
        self._connections: dict[object, str] = {}
        self._next_notice = 0.0
        self._listener_fd: int | None = None

    def listen(self, only_on: str | None) -> int:
        control = self._channel.socket
        if only_on:
            control.ipv6 = ":" in only_on
        if self._keys:
            self._authenticator = encryption.secure_server(control, self._keys)
        control.bind(tcp_address(only_on or "*", 0))
        return int(control.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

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
        if isinstance(message, NodeStatus):
            if self._routes.get(message.node.id) == frame.bytes:
                self._deliver(message)
            else:
                self._connect(frame, message)
        elif isinstance(message, TurnedAway):
            self._complain(printable(f"{message.host} was turned away: {message.why}"))
        elif isinstance(message, CtlRequest | NodeAnswer):
            if (
                message.node_id in self._members
                and self._routes.get(message.node_id) == frame.bytes
            ):
                self._deliver(message)
        else:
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
        with contextlib.suppress(zmq.ZMQError):  # the head's own node has no descriptor
            self._connections[frame.get(zmq.SRCFD)] = node.id

    def _on_event(self, event: int, descriptor: int) -> None:
        if event == zmq.EVENT_LISTENING:
            self._listener_fd = descriptor
        elif event & BAD_HANDSHAKE:
            if self._keys:
                self._complain(
                    "a connection was turned away, most likely for a wrong or missing secret"
                )
        elif node_id := self._connections.pop(descriptor, None):
            self._deliver(HungUp(node_id))

    def _complain(self, text: str) -> None:
        if (now := clock.now()) >= self._next_notice:
            self._next_notice = now + NOTICE_GAP
            self._say(f"warning: {text}")
