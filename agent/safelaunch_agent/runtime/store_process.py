"""The process that runs torch's own TCPStore, so that the agent need not import torch."""

import contextlib
import gc
import os
import signal
import socket
import sys
import time
import warnings
from collections.abc import Iterator
from typing import NoReturn

import psutil

from safelaunch_agent.runtime.linux import TREE_SIGNALS
from safelaunch_agent.runtime.network import own_address

CLIENT_POLL = 0.1


def main() -> None:
    serve(float(sys.argv[1]), *map(int, sys.argv[2:]))


def serve(
    patience: float, listener_fd: int, lifeline_fd: int, standby_fd: int | None = None
) -> NoReturn:
    for number in TREE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    warnings.simplefilter("ignore")  # the ranks import torch too, and show them

    gc.disable()  # it slows the import down, and nothing runs in Python after that
    sys.modules.setdefault("numpy", None)  # type: ignore[arg-type]  # likewise
    from torch.distributed import TCPStore

    if standby_fd is not None:
        _leave_standbys(standby_fd)

    with socket.socket(fileno=os.dup(listener_fd)) as listener:
        host, port = own_address(listener)
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener_fd}
    try:
        with _stderr_closed():
            _store = TCPStore(host, port, **options)
    except RuntimeError:  # in an older torch, only the older server takes a socket
        _store = TCPStore(host, port, use_libuv=False, **options)

    # An agent that lives ends us with SIGKILL. This returns once it and its guard are both dead,
    # which means that this node's ranks are gone. Those of the other nodes may not be.
    os.read(lifeline_fd, 1)
    deadline = time.monotonic() + patience
    while _count_clients(port) > 1 and time.monotonic() < deadline:  # one is `_store` itself
        time.sleep(CLIENT_POLL)
    os._exit(0)


@contextlib.contextmanager
def _stderr_closed() -> Iterator[None]:
    """torch's C++ logs an error before it raises it."""
    saved = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _leave_standbys(link: int) -> None:
    """Forks the next attempt's store, which then need not import torch. Returns in each in turn."""
    while not os.fork():
        os.write(link, str(os.getpid()).encode())
        if not os.read(link, 1):
            os._exit(0)
    os.close(link)


def _count_clients(port: int) -> int:
    return sum(
        connection.status == psutil.CONN_ESTABLISHED and connection.laddr.port == port
        for connection in psutil.Process().net_connections("tcp")
    )
