"""The one port that the user names. A node asks there for the greeting: where the head listens.

The request is a TCPStore GET. With the static backend the store takes the port over while ranks
run, and then answers a late node from a key, with no help from us. A foreign store answers with
nothing, which tells us at once that the port belongs to another job.
"""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable

import msgspec

from safelaunch_agent.model.greeting import Greeting
from safelaunch_agent.model.timeouts import POLL, TIME_TO_ANSWER
from safelaunch_agent.net import ip, tunnel
from safelaunch_agent.system import linux
from safelaunch_agent.system.tasks import within

GREETING_KEY = b"/safelaunch/greeting"
LONGEST_GREETING = 4096
BATCH = 64

_LENGTH = struct.Struct("=Q")
_VALIDATE, _SET, _GET = struct.pack("=BI", 0, 0x3C85F7CE), b"\x01", b"\x03"


def _sized(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


GREETING_REQUEST = _VALIDATE + _GET + _sized(GREETING_KEY)
TUNNEL_REQUEST = _VALIDATE + _GET + _sized(b"/safelaunch/a-tunnel")  # as long as the other


class ForeignStore(Exception):
    pass


class Greeter:
    def __init__(
        self, listener: socket.socket, greeting: Greeting, is_crowded: Callable[[], bool]
    ) -> None:
        """While the control port `is_crowded`, nodes wait here, where they know to try again.

        There they would take a full backlog for a firewall, or a slow handshake for a wrong secret.
        """
        self.listener = listener
        self._is_crowded = is_crowded
        self._pause: asyncio.TimerHandle | None = None
        self._greeting = greeting
        self._callers: dict[socket.socket, tuple[bytes, asyncio.TimerHandle]] = {}
        self._most_callers = linux.descriptor_limit() // 4
        self._loop = asyncio.get_running_loop()

    def open(self) -> None:
        self.listener.setblocking(False)
        self._loop.add_reader(self.listener, self._accept)

    def make_way_for_store(self) -> None:
        """Leaves the greeting in the backlog, as the first request that the store will read."""
        self._stop_accepting()
        request = _VALIDATE + _SET + _sized(GREETING_KEY)
        address = ip.own_address(self.listener)
        with contextlib.suppress(OSError), socket.create_connection(address, timeout=1) as store:
            store.sendall(request + _sized(msgspec.json.encode(self._greeting)))

    def close(self) -> None:
        self._stop_accepting()
        self.listener.close()
        for caller in list(self._callers):
            self._hang_up(caller)

    def _stop_accepting(self) -> None:
        self._loop.remove_reader(self.listener)
        if self._pause:
            self._pause.cancel()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            if self._is_crowded():
                self._stop_accepting()
                self._pause = self._loop.call_later(POLL, self.open)
                return
            for _ in range(BATCH):
                caller, _ = self.listener.accept()
                caller.setblocking(False)
                timeout = self._loop.call_later(TIME_TO_ANSWER, self._hang_up, caller)
                self._callers[caller] = b"", timeout
                self._loop.add_reader(caller.fileno(), self._listen_to, caller)
                if len(self._callers) > self._most_callers:  # idle ones must not use up our own
                    self._hang_up(next(iter(self._callers)))

    def _listen_to(self, caller: socket.socket) -> None:
        heard, timeout = self._callers[caller]
        with contextlib.suppress(OSError):
            more = caller.recv(len(GREETING_REQUEST) - len(heard))
            if heard + more == GREETING_REQUEST:
                address = ip.plain(caller.getsockname()[0])
                greeting = msgspec.structs.replace(self._greeting, address=address)
                caller.send(_sized(msgspec.json.encode(greeting)))
            elif heard + more == TUNNEL_REQUEST:
                control = ip.own_address(self.listener)[0], self._greeting.control_port
                tunnel.accept(caller.dup(), control)
            elif more and any(
                each.startswith(heard + more) for each in (GREETING_REQUEST, TUNNEL_REQUEST)
            ):
                self._callers[caller] = heard + more, timeout
                return
        self._hang_up(caller)

    def _hang_up(self, caller: socket.socket) -> None:
        self._callers.pop(caller)[1].cancel()
        self._loop.remove_reader(caller.fileno())
        caller.close()


async def fetch_greeting(address: str, port: int) -> Greeting:
    """Raises `ForeignStore`, or an `OSError` that says what came back instead of a greeting."""
    try:
        with contextlib.suppress(ForeignStore):  # our own, if we overtook the greeting
            return await within(TIME_TO_ANSWER, _fetch_greeting(address, port))
        return await within(TIME_TO_ANSWER, _fetch_greeting(address, port))
    except (EOFError, ValueError, msgspec.DecodeError):
        raise ConnectionError("what listens there is not safelaunch") from None


async def _fetch_greeting(address: str, port: int) -> Greeting:
    reader, writer = await asyncio.open_connection(address, port)
    with contextlib.closing(writer):
        writer.write(GREETING_REQUEST)
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        if length == 0:
            raise ForeignStore
        if length > LONGEST_GREETING:
            raise ValueError(length)
        return msgspec.json.decode(await reader.readexactly(length), type=Greeting)


async def try_connecting(address: str, port: int) -> OSError | None:
    try:
        _, writer = await within(TIME_TO_ANSWER, asyncio.open_connection(address, port))
    except OSError as error:
        return error
    writer.close()
    return None
