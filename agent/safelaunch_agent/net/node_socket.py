"""A node's connection to the head."""

import asyncio
from collections.abc import Callable

import zmq

from safelaunch_agent.model.ctl_messages import CtlQuery, JobAnswer
from safelaunch_agent.model.events import HeadGone, NodeEvent, Refused
from safelaunch_agent.model.messages import Directive, Downward, Upward
from safelaunch_agent.net import encryption, named_port
from safelaunch_agent.net.channel import Channel, tcp_address
from safelaunch_agent.system.tasks import spawn

IN_PROCESS = "inproc://head"
HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
HANDSHAKES_TRIED = 5

# After a cut, TCP would wait as long again before it next tried. A new connection is quicker.
UNACKNOWLEDGED_MS, CONNECT_MS = 2000, 1000


class NodeSocket:
    def __init__(
        self,
        head: tuple[str, int] | None,
        keys: encryption.Keys | None,
        post: Callable[[NodeEvent], None],
        ask: Callable[[CtlQuery | JobAnswer], None] = lambda _: None,
    ) -> None:
        """`head` is None beside the head."""
        self._head = head
        self._post = post
        self._ask = ask
        self._channel: Channel[Downward] = Channel(zmq.DEALER, Downward, self._receive)
        self._probe: asyncio.Task[None] | None = None
        # None once they prove nothing.
        self._failed_handshakes = 0 if keys and keys.are_secret else None
        socket = self._channel.socket
        if keys:
            encryption.secure_client(socket, keys)
        if head:
            socket.tcp_maxrt, socket.connect_timeout = UNACKNOWLEDGED_MS, CONNECT_MS
            trouble = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED | HANDSHAKE_FAILED
            self._channel.watch(trouble, self._on_trouble)
        socket.connect(tcp_address(*head) if head else IN_PROCESS)

    def send(self, message: Upward) -> None:
        self._channel.send(message)

    def close(self) -> None:
        if self._probe:
            self._probe.cancel()
        self._channel.close(flush=not self._failed_handshakes)

    def _receive(self, _: zmq.Frame, message: Downward) -> None:
        self._failed_handshakes = None
        if isinstance(message, Directive):
            self._post(message)
        else:
            self._ask(message)

    def _on_trouble(self, event: int, _: int) -> None:
        if event & HANDSHAKE_FAILED and self._failed_handshakes is not None:
            self._failed_handshakes += 1
            if self._failed_handshakes >= HANDSHAKES_TRIED:
                self._post(Refused())
        elif self._head and (self._probe is None or self._probe.done()):
            self._probe = spawn(self._notice_death(*self._head))

    async def _notice_death(self, address: str, port: int) -> None:
        """A broken connection proves nothing, but a refused one does."""
        if isinstance(await named_port.try_connecting(address, port), ConnectionRefusedError):
            self._post(HeadGone())
