"""What anybody can ask the named port of a job that the test has started."""

import json
import socket
import sys

from harness import PATIENCE
from safelaunch_agent.net.named_port import GREETING_REQUEST


def greeting_at(port):
    door = socket.create_connection(("127.0.0.1", port), PATIENCE)
    with door, door.makefile("rb") as answer:
        door.sendall(GREETING_REQUEST)
        return json.loads(answer.read(int.from_bytes(answer.read(8), sys.byteorder)))
