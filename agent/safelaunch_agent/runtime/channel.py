"""ZeroMQ sockets with every default chosen on purpose, and typed messages over them."""

import asyncio
import contextlib
import socket as sockets
from collections.abc import AsyncIterator
from typing import Any, Generic, TypeVar

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from safelaunch_agent.protocol.wording import host_and_port
from safelaunch_agent.runtime.network import BACKLOG

LARGEST_MESSAGE = 4 * 2**20
QUEUE_LENGTH = 1000  # beyond it messages are dropped, which the next one makes good
FAREWELL_MS = 1000

Received = TypeVar("Received")


def tcp_address(host: str, port: int) -> str:
    return f"tcp://{host_and_port(host, port)}"


def configure(socket: "zmq.Socket[Any]") -> None:
    socket.linger = 0
    socket.ipv6 = sockets.has_dualstack_ipv6()
    socket.backlog = BACKLOG
    socket.maxmsgsize = LARGEST_MESSAGE
    socket.sndhwm = socket.rcvhwm = QUEUE_LENGTH
    socket.reconnect_ivl, socket.reconnect_ivl_max = 100, 1000


class Channel(Generic[Received]):
    def __init__(self, context: zmq.asyncio.Context, kind: int, received: Any) -> None:
        self.socket = context.socket(kind)
        configure(self.socket)
        self._monitor: zmq.asyncio.Socket | None = None
        self._decoder: msgspec.msgpack.Decoder[Received] = msgspec.msgpack.Decoder(received)

    def send(self, message: object, route: bytes | None = None) -> None:
        body = message if isinstance(message, bytes) else msgspec.msgpack.encode(message)
        if not self.socket.closed:
            sent = self.socket.send_multipart([route, body] if route else [body], zmq.DONTWAIT)
            with contextlib.suppress(zmq.Again):
                sent.result()  # type: ignore[attr-defined]

    async def messages(self) -> AsyncIterator[tuple[zmq.Frame, Received]]:
        """Yields each with its first frame, the route back. Skips whatever is not a message."""
        received = 0
        while True:
            frames = await self.socket.recv_multipart(copy=False)
            received += 1
            if received % 256 == 0:  # a receive that is ready at once does not yield to the loop
                await asyncio.sleep(0)
            try:
                message = self._decoder.decode(frames[-1].buffer)
            except (msgspec.DecodeError, ValueError, RecursionError):
                continue
            yield frames[0], message

    def watch(self, events: int) -> AsyncIterator[int]:
        """Yields the value of each such event, which for a disconnect is the descriptor."""
        monitor = self._monitor = self.socket.get_monitor_socket(events)

        async def values() -> AsyncIterator[int]:
            while True:
                yield parse_monitor_message(await monitor.recv_multipart())["value"]

        return values()

    def close(self, flush: bool = False) -> None:
        if self._monitor:
            self.socket.disable_monitor()
            self._monitor.close(linger=0)
        self.socket.close(linger=FAREWELL_MS if flush else 0)
