"""The guard tells the head that its agent has died, so that nobody waits out the timeout."""

import contextlib
import time
from collections.abc import Callable, Iterator

import msgspec
import zmq

from safelaunch_agent.model.messages import AgentKilled
from safelaunch_agent.net import channel, encryption

REPEAT_AFTER = 0.5


@contextlib.contextmanager
def announce(
    head: tuple[str, int], node_id: str, keys: tuple[bytes, bytes]
) -> Iterator[Callable[[], None]]:
    """Surrounds the clean-up: the other nodes stop at once, but the store waits for its end.

    The caller keeps calling what this yields, or the head takes the guard for dead too.
    """
    said_at = float("-inf")

    def say(clear: bool) -> None:
        with contextlib.suppress(zmq.Again):  # a socket that was refused would block for good
            socket.send(msgspec.msgpack.encode(AgentKilled(node_id, clear)), zmq.DONTWAIT)

    def say_still_at_work() -> None:
        nonlocal said_at
        if time.monotonic() - said_at >= REPEAT_AFTER:
            said_at = time.monotonic()
            say(clear=False)

    with channel.open_socket(zmq.DEALER) as socket:
        encryption.secure_client(socket, encryption.Keys(*keys))
        socket.linger = channel.FAREWELL_MS[zmq.DEALER]
        socket.connect(channel.tcp_address(*head))
        say_still_at_work()
        yield say_still_at_work
        say(clear=True)
    channel.close_all()
