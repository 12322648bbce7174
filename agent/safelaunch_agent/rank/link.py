"""The rank's end of the socket to its agent."""

import os
import threading

import msgspec
import zmq

from safelaunch_agent.protocol.rank_messages import OrderMessage, RankConfig, RankMessage, Report
from safelaunch_agent.rank import background

REPLY_TIMEOUT = 5.0


class Link:
    def __init__(self, config: RankConfig) -> None:
        self._config = config
        self._pid = os.getpid()
        self._context = zmq.Context()
        self._lock = threading.RLock()
        with background.signals_blocked():  # the first socket starts ZeroMQ's threads
            self._outbox = self.open()

    @property
    def inherited(self) -> bool:
        """True in a forked child, which must never speak or wait as the rank."""
        return os.getpid() != self._pid

    def open(self) -> "zmq.Socket[bytes]":
        socket = self._context.socket(zmq.DEALER)
        socket.linger = 0
        socket.connect(f"ipc://{self._config.agent_socket}")
        return socket

    def send(self, socket: "zmq.Socket[bytes]", report: Report) -> None:
        message = RankMessage(self._config.attempt, self._config.local_rank, self._pid, report)
        if socket.poll(0, zmq.POLLOUT):
            socket.send(msgspec.msgpack.encode(message))

    def post(self, report: Report) -> None:
        """It gets out even if the caller goes on to hold the GIL."""
        if not self.inherited:
            with self._lock:
                self.send(self._outbox, report)

    def call(self, report: Report, timeout: float = 0.0) -> OrderMessage | None:
        """Wait, with the GIL released, until the agent has taken the report in.

        So the report is never overtaken by the news of this process's exit. Each call has a socket
        of its own, because it may come from any thread, or from a signal handler amid another call.
        """
        with self.open() as socket:
            self.send(socket, report)
            answered = socket.poll(int(1000 * (timeout + REPLY_TIMEOUT)))
            return receive_order(socket) if answered else None


def receive_order(socket: "zmq.Socket[bytes]") -> OrderMessage | None:
    """None for a bare acknowledgement."""
    body = socket.recv()
    return msgspec.msgpack.decode(body, type=OrderMessage) if body else None
