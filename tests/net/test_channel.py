"""What a large job asks of the sockets."""

import asyncio

import zmq

from safelaunch_agent.net import channel
from safelaunch_agent.net.channel import LARGEST_MESSAGE, Channel


def test_only_a_listener_limits_what_it_receives(tmp_path):
    large, address = "x" * 2 * LARGEST_MESSAGE, f"ipc://{tmp_path}/socket"

    async def exchange():
        heard, answer = [], asyncio.Future()

        def reply(route, message):
            heard.append(message)
            head.send(large, route.bytes)

        head = Channel(zmq.ROUTER, str, reply)
        node = Channel(zmq.DEALER, str, lambda _, message: answer.set_result(message))
        try:
            head.socket.bind(address)
            node.socket.connect(address)
            node.send(large)
            node.send("status")
            return heard, await asyncio.wait_for(answer, 120)
        finally:
            head.close()
            node.close()
            channel.close_all()

    assert asyncio.run(exchange()) == (["status"], large)
