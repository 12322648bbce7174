import asyncio
import contextlib
import socket

from safelaunch_agent.model.greeting import Greeting
from safelaunch_agent.net import ip, named_port


def test_a_backlog_that_is_over_a_quarter_full_is_crowded():
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=8))
        seen = []
        for _ in range(4):
            seen.append(ip.is_crowded(listener.fileno()))
            stack.enter_context(socket.create_connection(listener.getsockname()))
    assert seen == [False, False, False, True]


def test_a_node_is_greeted_only_once_the_control_port_has_room():
    crowded = [True, True, False]

    async def knock():
        listener = ip.listen(0, "127.0.0.1")
        greeting = Greeting(1, "job", "id", 5)
        greeter = named_port.Greeter(listener, greeting, lambda: crowded.pop(0))
        greeter.open()
        with contextlib.closing(greeter):
            return await named_port.fetch_greeting("127.0.0.1", ip.port_of(listener))

    assert asyncio.run(knock()).control_port == 5
    assert crowded == []
