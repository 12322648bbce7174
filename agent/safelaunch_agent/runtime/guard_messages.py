"""What an agent and its guard tell each other, over a socket pair that can carry descriptors."""

import socket
import struct
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

PRELOAD_VARIABLE = "_SAFELAUNCH_PRELOAD"  # it holds a `GuardConfig`

_LENGTH = struct.Struct("=I")


class Spawn(Struct, tag=True):
    """Comes with two descriptors: the rank's stdout and stderr."""

    argv: list[bytes]
    environment: dict[bytes, bytes]  # on top of the guard's own
    cpus: frozenset[int] | None
    shares_console: bool
    fresh: bool  # even under `--preload`
    descriptor_limit: int
    script_arguments: int  # how many of `argv`, from its end, are the script's own


class ForkStore(Struct, tag=True):
    """Comes with two descriptors: the store's listener and its lifeline."""

    patience: float


class GuardConfig(Struct):
    link_fd: int
    console_fd: int
    lifeline_fd: int
    keep_descendants: bool
    folder: bytes
    preload: tuple[str, ...]


class SetLastWords(Struct, tag=True):
    """Whom to tell if the agent dies."""

    head: tuple[str, int]
    node_id: str
    secret: bytes | None


class Farewell(Struct, tag=True):
    """The agent has cleaned up by itself."""


class Spawned(Struct, tag=True):
    pid: int | None
    error: str = ""


class Loaded(Struct, tag=True):
    """The modules of `--preload` are imported, unless there is an `error`."""

    error: str = ""


class Exited(Struct, tag=True):
    pid: int
    returncode: int


class Childless(Struct, tag=True):
    pass


class GotSignal(Struct, tag=True):
    number: int


Request = Spawn | ForkStore | SetLastWords | Farewell
Notice = Loaded | Spawned | Exited | Childless | GotSignal


def send(link: socket.socket, message: Request | Notice, descriptors: Sequence[int] = ()) -> None:
    body = msgspec.msgpack.encode(message)
    data = _LENGTH.pack(len(body)) + body
    sent = socket.send_fds(link, [data], descriptors) if descriptors else 0
    if sent < len(data):
        link.sendall(data[sent:])


def receive(link: socket.socket, kind: Any) -> tuple[Any, list[int]]:
    """Raises `EOFError` once the other side is gone."""
    try:
        header, descriptors, _, _ = socket.recv_fds(link, _LENGTH.size, 2)
        (length,) = _LENGTH.unpack(header)
        body = b""
        while len(body) < length and (more := link.recv(length - len(body))):
            body += more
        return msgspec.msgpack.decode(body, type=kind), descriptors
    except (OSError, struct.error, msgspec.DecodeError):
        raise EOFError from None
