"""A node's connection to the head."""

from collections.abc import AsyncIterator, Callable

import zmq
import zmq.asyncio

from safelaunch_agent.protocol.events import HeadGone, NodeEvent
from safelaunch_agent.protocol.messages import Directive, NodeStatus
from safelaunch_agent.runtime import door
from safelaunch_agent.runtime.channel import Channel, tcp_address
from safelaunch_agent.runtime.tasks import spawn

IN_PROCESS = "inproc://head"


class Uplink:
    def __init__(
        self,
        context: zmq.asyncio.Context,
        head: tuple[str, int] | None,
        post: Callable[[NodeEvent], None],
    ) -> None:
        """`head` is None on the head itself."""
        self._post = post
        self._channel: Channel[Directive] = Channel(context, zmq.DEALER, Directive)
        self._tasks = [spawn(self._receive())]
        if head:
            trouble = self._channel.watch(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
            self._tasks.append(spawn(self._notice_death(trouble, *head)))
        self._channel.socket.connect(tcp_address(*head) if head else IN_PROCESS)

    def send(self, status: NodeStatus) -> None:
        self._channel.send(status)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._channel.close(flush=True)

    async def _receive(self) -> None:
        async for _, directive in self._channel.messages():
            self._post(directive)

    async def _notice_death(self, trouble: AsyncIterator[int], address: str, port: int) -> None:
        """A broken connection proves nothing, but a refused one does."""
        async for _ in trouble:
            if isinstance(await door.try_connecting(address, port), ConnectionRefusedError):
                self._post(HeadGone())
