"""ZeroMQ sockets with every default chosen on purpose, and typed messages over them.

They call back from the event loop. `zmq.asyncio` was rejected: a future for every message costs
the head of a large job more than all its decisions.
"""

import asyncio
import socket as sockets
import time
import uuid
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

import msgspec
import zmq
from zmq.utils.monitor import parse_monitor_message

from safelaunch_agent.model.wording import host_and_port
from safelaunch_agent.net.ip import BACKLOG

LARGEST_MESSAGE = 4 * 2**20  # to a listening socket, which strangers can reach
SEND_QUEUE = 1000  # beyond it messages are dropped, which the next one makes good
RECEIVE_QUEUE = 16  # for each peer; beyond it the peer has to wait
# ZeroMQ may wait all of it for a peer that has just gone. Only a client may yet have to connect.
FAREWELL_MS: dict[int, int] = {zmq.DEALER: 1000, zmq.ROUTER: 100}
HANDSHAKE_MS = 10_000
BATCH = 256  # messages read before the loop's other work gets a turn

Received = TypeVar("Received")
Socket: TypeAlias = "zmq.Socket[bytes]"

_HAS_IPV6 = sockets.has_dualstack_ipv6()
_AT_ONCE, _MORE = int(zmq.DONTWAIT), int(zmq.SNDMORE | zmq.DONTWAIT)
_send: Callable[..., object] = zmq.backend.Socket.send  # past pyzmq's conveniences
_receive: Callable[..., zmq.Frame] = zmq.backend.Socket.recv


def tcp_address(host: str, port: int) -> str:
    return f"tcp://{host_and_port(host, port)}"


def open_socket(kind: int) -> Socket:
    socket: Socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.ipv6 = _HAS_IPV6
    socket.backlog = BACKLOG
    socket.maxmsgsize = -1 if kind == zmq.DEALER else LARGEST_MESSAGE
    socket.sndhwm, socket.rcvhwm = SEND_QUEUE, RECEIVE_QUEUE
    socket.handshake_ivl = HANDSHAKE_MS
    socket.reconnect_ivl, socket.reconnect_ivl_max = 100, 400
    return socket


def close_all() -> None:
    """Waits for what sockets that were closed with a flush still have to send."""
    zmq.Context.instance().destroy()


class Reader:
    """Hands each message of a socket, as its frames, to `deliver`."""

    def __init__(self, socket: Socket, deliver: Callable[[list[zmq.Frame]], None]) -> None:
        self._socket = socket
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._descriptor = socket.fileno()
        self._due = False
        self._loop.add_reader(self._descriptor, self._drain)
        self.look_soon()

    def look_soon(self) -> None:
        """The descriptor signals only changes, and any use of the socket may swallow one."""
        if not self._due:
            self._due = True
            self._loop.call_soon(self._drain)

    def _drain(self) -> None:
        socket, self._due = self._socket, True
        for _ in range(BATCH):
            try:
                frames = [_receive(socket, _AT_ONCE, False)]
            except zmq.ZMQError:  # there is no more, or the socket has been closed
                self._due = False
                return
            while frames[-1].more:
                frames.append(_receive(socket, _AT_ONCE, False))
            self._deliver(frames)
        self._loop.call_soon(self._drain)

    def close(self, linger: int = 0) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._descriptor)
            self._socket.close(linger=linger)


class Channel(Generic[Received]):
    def __init__(
        self,
        kind: int,
        received: Any,
        deliver: Callable[[zmq.Frame, Received], None],
        most_per_second: int | None = None,
    ) -> None:
        """`deliver` gets each message with its first frame, the route back. Garbage is dropped."""
        self.socket = open_socket(kind)
        self._deliver = deliver
        self._decoder: msgspec.msgpack.Decoder[Received] = msgspec.msgpack.Decoder(received)
        self._encode = msgspec.msgpack.Encoder().encode
        self._most_per_second = most_per_second
        self._second, self._counts = 0, dict[bytes, int]()
        self._reader = Reader(self.socket, self._decode)
        self._monitor: Reader | None = None
        self._farewell = FAREWELL_MS[kind]

    def send(self, message: object, route: bytes | None = None) -> None:
        body = message if isinstance(message, bytes) else self._encode(message)
        if not self.socket.closed and (route or len(body) <= LARGEST_MESSAGE):
            try:
                if route:
                    _send(self.socket, route, _MORE)
                _send(self.socket, body, _AT_ONCE)
            except zmq.Again:
                pass
            self._reader.look_soon()

    def _decode(self, frames: list[zmq.Frame]) -> None:
        if self._most_per_second and self._count(frames[0].bytes) > self._most_per_second:
            return
        try:
            message = self._decoder.decode(frames[-1].bytes)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return
        self._deliver(frames[0], message)

    def _count(self, route: bytes) -> int:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._counts = second, {}
        count = self._counts[route] = self._counts.get(route, 0) + 1
        return count

    def watch(self, events: int, deliver: Callable[[int, int], None]) -> None:
        """`deliver` gets each such event with its value: for a disconnect, the descriptor."""

        def parse(frames: list[zmq.Frame]) -> None:
            event = parse_monitor_message([frame.bytes for frame in frames])
            deliver(event["event"], event["value"])

        address = f"inproc://events-{uuid.uuid4().hex}"
        self.socket.monitor(address, events)
        monitor = self.socket.context.socket(zmq.PAIR)
        monitor.rcvhwm = 0  # with the queue full, ZeroMQ's thread would stop, and `close` with it
        monitor.connect(address)
        self._monitor = Reader(monitor, parse)

    def close(self, flush: bool = False) -> None:
        if self._monitor and not self.socket.closed:
            self.socket.disable_monitor()
            self._monitor.close()
        self._reader.close(self._farewell if flush else 0)
