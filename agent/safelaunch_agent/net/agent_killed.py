"""The guard tells the head that its agent has died, so that nobody waits out the timeout."""

import contextlib
from collections.abc import Iterator

import msgspec
import zmq

from safelaunch_agent.model.messages import AgentKilled
from safelaunch_agent.net import channel, encryption


@contextlib.contextmanager
def announce(head: tuple[str, int], node_id: str, secret: bytes | None) -> Iterator[None]:
    """Surrounds the clean-up: the other nodes stop at once, but the store waits for its end."""
    with channel.open_socket(zmq.DEALER) as socket:
        encryption.secure_client(socket, encryption.Keys.from_secret(secret) if secret else None)
        socket.linger = channel.FAREWELL_MS[zmq.DEALER]
        socket.connect(channel.tcp_address(*head))
        socket.send(msgspec.msgpack.encode(AgentKilled(node_id, clear=False)))
        yield
        socket.send(msgspec.msgpack.encode(AgentKilled(node_id, clear=True)))
    channel.close_all()
