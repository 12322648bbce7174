"""Who could wake a real thread, as read from its system call."""

import os
import sys

import psutil
import pytest

from harness import without_torch
from safelaunch_agent.diagnosis.ranks.wakers import Waker
from safelaunch_agent.probes import sleeps

pytestmark = without_torch

SET_UP = """
import ctypes, os, select, selectors, signal, socket, threading, time
own_pipe, own_pair = os.pipe(), socket.socketpair()
server = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(server.getsockname())
accepted = server.accept()
unix_server = socket.create_server(f"\\0test{os.getpid()}", family=socket.AF_UNIX)

def watch(kind, *files, timeout=None):
    selector = getattr(selectors, kind + "Selector")()
    for each in files:
        selector.register(each, selectors.EVENT_READ)
    selector.select(timeout)

print("ready", flush=True)
"""
KINDS = "Select", "Poll", "Epoll"
WAITS = [
    ("threading.Event().wait()", Waker.THREAD, 0),
    ("os.read(own_pipe[0], 1)", Waker.PROCESS, 0),
    ("os.write(own_pipe[1], bytes(10**7))", Waker.PROCESS, 0),
    ("own_pair[0].recv(1)", Waker.PROCESS, 0),
    ("client.recv(1)", Waker.PROCESS, 0),
    ("server.accept()", Waker.CLIENT, 0),
    ("unix_server.accept()", Waker.CLIENT, 0),
    ("time.sleep(900)", Waker.TIMER, 900),
    ("threading.Event().wait(900)", Waker.TIMER, 900),
    ("ctypes.CDLL(None).sleep(900)", Waker.TIMER, 900),
    ("os.read(0, 1)", Waker.OUTSIDE, 0),
    ("signal.signal(signal.SIGALRM, print); signal.pause()", Waker.OUTSIDE, 0),
    *((f"watch({each!r}, own_pipe[0], client)", Waker.PROCESS, 0) for each in KINDS),
    *((f"watch({each!r}, own_pipe[0], timeout=900)", Waker.TIMER, 900) for each in KINDS),
    *((f"watch({each!r}, server, 0)", Waker.OUTSIDE, 0) for each in KINDS),
]


@pytest.mark.parametrize(("wait", "waker", "timeout"), WAITS)
def test_a_wait_is_read(lab, wait, waker, timeout):
    source, sink = os.pipe()
    run = lab.command(sys.executable, "-I", "-S", "-c", SET_UP + wait, stdin=source)
    run.expect("ready")
    process = psutil.Process(run.process.pid)
    while process.status() != psutil.STATUS_SLEEPING:
        os.sched_yield()
    (waiter,) = sleeps.look([process])
    process.kill()
    run.finish()
    os.close(source)
    os.close(sink)
    assert waiter.waker is waker
    assert timeout / 2 <= waiter.soonest <= waiter.latest <= timeout
