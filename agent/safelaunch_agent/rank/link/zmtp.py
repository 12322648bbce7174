"""A ZeroMQ DEALER on one Unix socket: ZMTP 3.0 with no security, and messages of one frame.

pyzmq was rejected here. libzmq starts threads, takes a dozen descriptors, and aborts the whole
process when the script closes one of them.
"""

import contextlib
import select
import socket
from collections.abc import Iterator

from safelaunch_agent.rank.descriptors import OwnDescriptor

GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
READY = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
LONG, COMMAND = 2, 4  # a frame's flags
HANDSHAKE_TIMEOUT = 20.0


class Connection:
    def __init__(self, path: str) -> None:
        self._descriptor = OwnDescriptor(socket.socket(socket.AF_UNIX).detach())
        self._socket = socket.socket(fileno=self._descriptor.number)
        self._received = b""
        try:
            self._shake_hands(path)
        except BaseException:
            self.close()
            raise

    def _shake_hands(self, path: str) -> None:
        self._socket.settimeout(HANDSHAKE_TIMEOUT)
        self._socket.connect(path)
        self._socket.sendall(GREETING + _frame(READY, COMMAND), socket.MSG_NOSIGNAL)
        while len(self._received) < len(GREETING):
            self._read()
        self._received = self._received[len(GREETING) :]
        while self._take_frame() is None:  # the peer hangs up on a message that beats its READY
            self._read()
        self._socket.settimeout(None)

    @property
    def is_intact(self) -> bool:
        return self._descriptor.is_intact

    def send(self, body: bytes) -> None:
        """Dropped if the peer has fallen far behind."""
        if self._is_ready(select.POLLOUT, 0):
            with self._unless_closed():
                self._socket.sendall(_frame(body), socket.MSG_NOSIGNAL)

    def receive(self, timeout: float) -> list[bytes]:
        if self._is_ready(select.POLLIN, timeout) and self.is_intact:
            with self._unless_closed():
                self._read()
        return list(iter(self._take_frame, None))

    def wake_reader(self) -> None:
        if self.is_intact:
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        if self.is_intact:
            self._socket.close()
        else:
            self._socket.detach()

    @contextlib.contextmanager
    def _unless_closed(self) -> Iterator[None]:
        """The script may close it between any check and its use. The link then connects again."""
        try:
            yield
        except OSError:
            if self.is_intact:
                raise

    def _is_ready(self, event: int, timeout: float) -> bool:
        poller = select.poll()
        poller.register(self._descriptor.number, event)
        return bool(poller.poll(1000 * max(timeout, 0)))

    def _read(self) -> None:
        if not (data := self._socket.recv(4096)):
            raise ConnectionError("the agent has hung up")
        self._received += data

    def _take_frame(self) -> bytes | None:
        data = self._received
        start = 9 if data and data[0] & LONG else 2
        end = start + int.from_bytes(data[1:start], "big")
        if len(data) < end:
            return None
        self._received = data[end:]
        return data[start:end]


def _frame(body: bytes, flags: int = 0) -> bytes:
    return bytes([flags | LONG]) + len(body).to_bytes(8, "big") + body
