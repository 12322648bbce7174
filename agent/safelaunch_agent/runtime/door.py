"""The one port that the user names. It tells a node that knocks where the head listens.

A knock is a TCPStore GET. With the static backend the store takes the port over while ranks run,
and then answers a late knock from a key, with no help from us. A foreign store answers with
nothing, which tells us at once that the port belongs to another job.
"""

import asyncio
import contextlib
import socket
import struct

import msgspec

from safelaunch_agent.protocol.messages import Greeting
from safelaunch_agent.runtime import network
from safelaunch_agent.runtime.tasks import spawn, within

GREETING_KEY = b"/safelaunch/greeting"
KNOCK_TIMEOUT = 5.0
LONGEST_GREETING = 4096
MOST_CALLERS = 128

_LENGTH = struct.Struct("=Q")
_VALIDATE, _SET, _GET = struct.pack("=BI", 0, 0x3C85F7CE), b"\x01", b"\x03"


def _sized(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


KNOCK = _VALIDATE + _GET + _sized(GREETING_KEY)


class ForeignStore(Exception):
    pass


class Door:
    def __init__(self, listener: socket.socket, greeting: Greeting) -> None:
        self.listener = listener
        self._greeting = greeting
        self._callers: dict[socket.socket, asyncio.Task[None]] = {}

    def open(self) -> None:
        self.listener.setblocking(False)
        asyncio.get_running_loop().add_reader(self.listener, self._accept)

    def make_way_for_store(self) -> None:
        """Leaves the greeting in the backlog, as the first request that the store will read."""
        asyncio.get_running_loop().remove_reader(self.listener)
        request = _VALIDATE + _SET + _sized(GREETING_KEY)
        address = network.own_address(self.listener)
        with contextlib.suppress(OSError), socket.create_connection(address, timeout=1) as store:
            store.sendall(request + _sized(msgspec.json.encode(self._greeting)))

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self.listener)
        self.listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self.listener.accept()
            self._callers[connection] = spawn(self._greet(connection))
            self._callers[connection].add_done_callback(
                lambda _: self._callers.pop(connection, None)
            )
            if len(self._callers) > MOST_CALLERS:  # a node speaks at once, so the oldest is none
                self._callers.pop(next(iter(self._callers))).cancel()

    async def _greet(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, EOFError):
            address = network.plain(connection.getsockname()[0])
            reader, writer = await asyncio.open_connection(sock=connection)
            with contextlib.closing(writer):
                if await within(KNOCK_TIMEOUT, reader.readexactly(len(KNOCK))) == KNOCK:
                    greeting = msgspec.structs.replace(self._greeting, address=address)
                    writer.write(_sized(msgspec.json.encode(greeting)))


async def knock(address: str, port: int) -> Greeting:
    """Raises `ForeignStore`, or an `OSError` that says what came back instead of a greeting."""
    try:
        with contextlib.suppress(ForeignStore):  # our own, if we overtook the greeting
            return await within(KNOCK_TIMEOUT, _knock(address, port))
        return await within(KNOCK_TIMEOUT, _knock(address, port))
    except (EOFError, ValueError, msgspec.DecodeError):
        raise ConnectionError("what listens there is not safelaunch") from None


async def _knock(address: str, port: int) -> Greeting:
    reader, writer = await asyncio.open_connection(address, port)
    with contextlib.closing(writer):
        writer.write(KNOCK)
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        if length == 0:
            raise ForeignStore
        if length > LONGEST_GREETING:
            raise ValueError(length)
        return msgspec.json.decode(await reader.readexactly(length), type=Greeting)


async def try_connecting(address: str, port: int) -> OSError | None:
    try:
        _, writer = await within(KNOCK_TIMEOUT, asyncio.open_connection(address, port))
    except OSError as error:
        return error
    writer.close()
    return None
