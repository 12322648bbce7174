"""The one way to start a process of our own, and to talk to it.

A helper gets one end of a socket pair. Its first message is its configuration, and the rest are
typed too. Each side learns of the other's death from the end of the link. ZeroMQ was rejected here:
it cannot carry descriptors, and its threads would not survive the guard's forks.
"""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from safelaunch_agent.system import linux

LINK_VARIABLE = "_SAFELAUNCH_LINK"
MOST_DESCRIPTORS = 2

Config = TypeVar("Config")
Received = TypeVar("Received")

pids: set[int] = set()  # our own children, which are not the job's

_LENGTH = struct.Struct("=I")


class Link(Generic[Received]):
    def __init__(self, end: socket.socket, received: Any) -> None:
        self.socket = end
        self._received = received

    def send(self, message: object, descriptors: Sequence[int] = ()) -> bool:
        """False if the other side is gone."""
        body = msgspec.msgpack.encode(message)
        data = _LENGTH.pack(len(body)) + body
        try:
            sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
            if sent < len(data):
                self.socket.sendall(data[sent:])
        except OSError:
            return False
        return True

    def receive(self) -> Received:
        """Blocks. Raises `EOFError` once the other side is gone."""
        return self.receive_with_descriptors()[0]

    def receive_with_descriptors(self) -> tuple[Received, list[int]]:
        try:
            header, descriptors, _, _ = socket.recv_fds(self.socket, _LENGTH.size, MOST_DESCRIPTORS)
            (length,) = _LENGTH.unpack(header)
            body = b""
            while len(body) < length and (more := self.socket.recv(length - len(body))):
                body += more
            return msgspec.msgpack.decode(body, type=self._received), descriptors
        except (OSError, struct.error, msgspec.DecodeError):
            raise EOFError from None

    def hang_up(self) -> None:
        """Unlike closing the socket, this works while a thread or a fork still uses it."""
        with self.socket, contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class Helper(Generic[Received]):
    """It runs in a session of its own, with `TREE_SIGNALS` blocked until it chooses otherwise."""

    def __init__(
        self,
        command: Sequence[str],
        config: object,
        received: Any,
        pass_fds: Sequence[int] = (),
        variables: Mapping[str, str] | None = None,
        **streams: int,
    ) -> None:
        ours, theirs = socket.socketpair()
        self.link: Link[Received] = Link(ours, received)
        address = f"{theirs.fileno()} {os.getpid()}"
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, linux.TREE_SIGNALS)
        try:
            self._process = subprocess.Popen(
                command,
                env={**os.environ, **(variables or {}), LINK_VARIABLE: address},
                pass_fds=[theirs.fileno(), *pass_fds],
                start_new_session=True,
                **streams,  # type: ignore[call-overload]
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self.pid: int = self._process.pid
        pids.add(self.pid)
        self.link.send(config)

    def kill(self) -> None:
        self._process.kill()

    def wait(self, timeout: float | None = None) -> int:
        returncode: int = self._process.wait(timeout)
        pids.discard(self.pid)
        return returncode


def python_command(module: str) -> list[str]:
    """Runs `module.main()`. With `-m`, a file in the working directory could shadow a module."""
    code = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main()"
    return [sys.executable, "-c", code]


def connect(
    config: type[Config], received: Any, die_with_parent: bool = False
) -> tuple[Config, Link[Any]]:
    """What a helper calls first."""
    descriptor, parent = map(int, os.environ.pop(LINK_VARIABLE).split())
    if die_with_parent:
        linux.signal_at_parents_death(signal.SIGKILL, parent)
    end = socket.socket(fileno=descriptor)
    end.set_inheritable(False)
    try:
        return Link[Config](end, config).receive(), Link(end, received)
    except EOFError:
        os._exit(1)
