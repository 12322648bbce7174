"""The rank's socket, against a real ZeroMQ ROUTER."""

import os

import pytest
import zmq

from safelaunch_agent.rank.link.zmtp import Connection


@pytest.mark.quick
def test_a_socket_that_the_script_has_just_closed_is_no_error(lab):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as agent:
        agent.bind(f"ipc://{lab.temp}/socket")
        connection = Connection(f"{lab.temp}/socket")
        connection.send(b"beat")
        assert agent.recv_multipart()[1] == b"beat"
        os.close(connection._descriptor.number)
        connection.send(b"lost")
        assert connection.receive(0) == [] and not connection.is_intact
        connection.close()
    (lab.temp / "socket").unlink(missing_ok=True)
