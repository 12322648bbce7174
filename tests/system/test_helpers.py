"""Real helper processes, and the link to them."""

import os
import signal
import sys

import pytest

from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.system import helpers, torch_call

ECHO = """
import os
from safelaunch_agent.system import helpers
prefix, link = helpers.connect(bytes, bytes)
try:
    while True:
        data, descriptors = link.receive_with_descriptors()
        link.send(prefix + data + b"".join(os.read(each, 9) for each in descriptors))
except EOFError:
    raise SystemExit(7)
"""


@pytest.fixture
def echo():
    helper = helpers.Helper([sys.executable, "-c", ECHO], b">", bytes)
    yield helper
    helper.kill()
    helper.link.hang_up()
    helper.wait()
    assert helper.pid not in helpers.pids


def test_large_messages_and_descriptors_arrive(echo):
    reader, writer = os.pipe()
    os.write(writer, b"!")
    data = os.urandom(3 * 2**20)
    assert echo.link.send(data, [reader]) and echo.link.receive() == b">" + data + b"!"
    for descriptor in (reader, writer):
        os.close(descriptor)


def test_a_signal_to_the_whole_tree_spares_it_and_a_hang_up_ends_it(echo):
    os.kill(echo.pid, signal.SIGTERM)
    assert echo.link.send(b"a") and echo.link.receive() == b">a"
    echo.link.hang_up()
    assert echo.wait() == 7


def test_its_death_shows_on_the_link(echo):
    echo.kill()
    echo.wait()
    assert not echo.link.send(b"a")
    with pytest.raises(EOFError):
        echo.link.receive()


def _share(total: int, parts: frozenset[int]) -> list[int]:
    print("a plugin may print")
    return sorted(total // part for part in parts)


def test_a_call_returns_its_result_or_names_its_error(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(__file__))
    assert torch_call.call(_share, 6, frozenset([2, 3])) == [2, 3]
    with pytest.raises(LaunchError, match=r"^torch failed at share: ZeroDivisionError"):
        torch_call.call(_share, 6, frozenset([0]))
