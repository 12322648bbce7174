"""Limits the connections that strangers can hold on a ZeroMQ socket, which itself sets no limit."""

import contextlib
import socket
from collections.abc import Callable

import zmq

from safelaunch_agent.system import linux

EVENTS = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
SPARE_ROOM = 1024  # so that a node has time to say who it is, also in a flood


def room_for(least_nodes: int, most_nodes: int) -> int:
    """Through the tunnel a connection takes three descriptors, and two threads."""
    return max(least_nodes, min(most_nodes + SPARE_ROOM, linux.descriptor_limit() // 8))


class Newcomers:
    """The latest connections, by descriptor. One that drops out is cut, unless it `may_stay`."""

    def __init__(self, port: int, room: int, may_stay: Callable[[int], bool]) -> None:
        self._port = port
        self._room = room
        self._may_stay = may_stay
        self._descriptors: dict[int, None] = {}  # oldest first

    def hear(self, event: int, descriptor: int) -> None:
        """One of `EVENTS`."""
        self._descriptors.pop(descriptor, None)
        if event == zmq.EVENT_ACCEPTED:
            self._descriptors[descriptor] = None
        if len(self._descriptors) > self._room:
            del self._descriptors[oldest := next(iter(self._descriptors))]
            if not self._may_stay(oldest):
                self._cut(oldest)

    def _cut(self, descriptor: int) -> None:
        """ZeroMQ closes it. It may have done so already, and the number may be in other use."""
        with contextlib.suppress(OSError):
            connection = socket.socket(fileno=descriptor)
            try:
                if connection.getsockname()[1:2] == (self._port,):
                    connection.shutdown(socket.SHUT_RDWR)
            finally:
                connection.detach()
