"""Tells the head that an agent has died, so that nobody waits out the heartbeat timeout."""

import contextlib
from collections.abc import Iterator

import msgspec
import zmq

from safelaunch_agent.protocol.messages import LastWords
from safelaunch_agent.runtime import channel, curve
from safelaunch_agent.runtime.guard_messages import SetLastWords


@contextlib.contextmanager
def announce(recipient: SetLastWords | None) -> Iterator[None]:
    """Surrounds the clean-up: the other nodes stop at once, but the store waits for its end."""
    if recipient is None:
        yield
        return
    with zmq.Context() as context, channel.open_socket(context, zmq.DEALER) as socket:
        curve.secure_client(
            socket, curve.Keys.from_secret(recipient.secret) if recipient.secret else None
        )
        socket.linger = channel.FAREWELL_MS[zmq.DEALER]
        socket.connect(channel.tcp_address(*recipient.head))
        socket.send(msgspec.msgpack.encode(LastWords(recipient.node_id, clear=False)))
        yield
        socket.send(msgspec.msgpack.encode(LastWords(recipient.node_id, clear=True)))
