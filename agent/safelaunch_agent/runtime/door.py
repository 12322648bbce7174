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
from safelaunch_agent.runtime import descriptors, network
from safelaunch_agent.runtime.tasks import within

GREETING_KEY = b"/safelaunch/greeting"
KNOCK_TIMEOUT = 5.0
LONGEST_GREETING = 4096
BATCH = 64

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
        self._callers: dict[socket.socket, tuple[bytes, asyncio.TimerHandle]] = {}
        self._most_callers = descriptors.soft_limit() // 4
        self._loop = asyncio.get_running_loop()

    def open(self) -> None:
        self.listener.setblocking(False)
        self._loop.add_reader(self.listener, self._accept)

    def make_way_for_store(self) -> None:
        """Leaves the greeting in the backlog, as the first request that the store will read."""
        self._loop.remove_reader(self.listener)
        request = _VALIDATE + _SET + _sized(GREETING_KEY)
        address = network.own_address(self.listener)
        with contextlib.suppress(OSError), socket.create_connection(address, timeout=1) as store:
            store.sendall(request + _sized(msgspec.json.encode(self._greeting)))

    def close(self) -> None:
        self._loop.remove_reader(self.listener)
        self.listener.close()
        for caller in list(self._callers):
            self._hang_up(caller)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            for _ in range(BATCH):
                caller, _ = self.listener.accept()
                caller.setblocking(False)
                timeout = self._loop.call_later(KNOCK_TIMEOUT, self._hang_up, caller)
                self._callers[caller] = b"", timeout
                self._loop.add_reader(caller.fileno(), self._listen_to, caller)
                if len(self._callers) > self._most_callers:  # idle ones must not use up our own
                    self._hang_up(next(iter(self._callers)))

    def _listen_to(self, caller: socket.socket) -> None:
        heard, timeout = self._callers[caller]
        with contextlib.suppress(OSError):
            more = caller.recv(len(KNOCK) - len(heard))
            if heard + more == KNOCK:
                address = network.plain(caller.getsockname()[0])
                greeting = msgspec.structs.replace(self._greeting, address=address)
                caller.send(_sized(msgspec.json.encode(greeting)))
            elif more and KNOCK.startswith(heard + more):
                self._callers[caller] = heard + more, timeout
                return
        self._hang_up(caller)

    def _hang_up(self, caller: socket.socket) -> None:
        self._callers.pop(caller)[1].cancel()
        self._loop.remove_reader(caller.fileno())
        caller.close()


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
