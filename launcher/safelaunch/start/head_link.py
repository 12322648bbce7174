"""The launcher's end of `net.launcher_link`, and the loop in which it waits for srun."""

import contextlib
import hmac
import os
import secrets
import selectors
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence

from safelaunch_agent.net import ip

MOST_STRANGERS = 64
TIME_TO_FLUSH = 2.0


class HeadLink:
    def __init__(self, signals: Sequence[int]) -> None:
        self._listener = ip.listen(0)
        self._listener.setblocking(False)
        self.port = ip.port_of(self._listener)
        self.token = secrets.token_hex(16)
        self.exit_code: int | None = None
        self._head: socket.socket | None = None
        self._is_in_haste = False
        self._strangers: dict[socket.socket, bytes] = {}
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *signals):
            signal.signal(number, lambda *_: None)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._signals, selectors.EVENT_READ)
        self._selector.register(self._listener, selectors.EVENT_READ)

    def signals_until_exit_of(
        self, srun: "subprocess.Popen[bytes]", patience: float
    ) -> Iterator[int]:
        """The head leaves last, so an agent that stays for `patience` after it must be frozen."""
        while srun.poll() is None:
            head_has_left = self.exit_code is not None and not self._head
            wait = TIME_TO_FLUSH if self._is_in_haste else min(patience, 3600)
            if not (ready := self._selector.select(wait if head_has_left else None)):
                srun.terminate()
            for key, _ in ready:
                if key.fileobj == self._signals:
                    yield from (
                        each for each in os.read(self._signals, 256) if each != signal.SIGCHLD
                    )
                elif key.fileobj is self._listener and self._listener.fileno() >= 0:
                    self._accept()
                elif isinstance(key.fileobj, socket.socket) and key.fileobj.fileno() >= 0:
                    self._read(key.fileobj)
        if self._head:
            self._read(self._head)

    def note_stop(self) -> None:
        """After the verdict, it ends the wait for a frozen agent."""
        self._is_in_haste |= self.exit_code is not None

    def pass_on(self, number: int) -> bool:
        with contextlib.suppress(OSError):
            if self._head:
                return bool(self._head.send(bytes([number])))
        return self.exit_code is not None

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ)
            self._strangers[connection] = b""
            if len(self._strangers) > MOST_STRANGERS:
                self._drop(next(iter(self._strangers)))

    def _read(self, connection: socket.socket) -> None:
        known = self._strangers.get(connection, b"")
        try:
            data = connection.recv(len(self.token) - len(known))
        except OSError:
            data = b""
        if not data:
            self._drop(connection)
        elif connection is self._head:
            self.exit_code = data[0]
        elif hmac.compare_digest(known + data, self.token.encode()):
            del self._strangers[connection]
            self._head = connection
            for other in (self._listener, *self._strangers):  # so the token is good only once
                self._drop(other)
        else:
            self._strangers[connection] = known + data

    def _drop(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        connection.close()
        self._strangers.pop(connection, None)
        if connection is self._head:
            self._head = None
