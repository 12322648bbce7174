"""The process that runs torch's own TCPStore, so that the agent need not import torch."""

import contextlib
import gc
import importlib.util
import os
import signal
import socket
import sys
import time
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import psutil
from msgspec import Struct

from safelaunch_agent.model.timeouts import POLL
from safelaunch_agent.net.ip import own_address
from safelaunch_agent.system import helpers
from safelaunch_agent.system.linux import TREE_SIGNALS


class StoreConfig(Struct):
    patience: float  # for other nodes' ranks, once this node's agent and guard are dead
    listener_fd: int
    lifeline_fd: int
    native_only: bool = False


def main() -> None:
    config, link = helpers.connect(StoreConfig, None)
    serve(config, on_loaded=lambda: link.send(None))


def serve(config: StoreConfig, on_loaded: Callable[[], object] = lambda: None) -> NoReturn:
    listener_fd = config.listener_fd
    for number in TREE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    warnings.simplefilter("ignore")  # the ranks import torch too, and show them

    gc.disable()  # it slows the import down, and nothing runs in Python after that
    sys.modules.setdefault("numpy", None)  # type: ignore[arg-type]  # likewise
    store_class = _load_natively() if config.native_only else _import_whole()
    on_loaded()

    with socket.socket(fileno=os.dup(listener_fd)) as listener:
        host, port = own_address(listener)
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener_fd}
    try:
        with _stderr_closed():
            _store = store_class(host, port, **options)
    except RuntimeError:  # in an older torch, only the older server takes a socket
        _store = store_class(host, port, use_libuv=False, **options)

    # An agent that lives ends us with SIGKILL. This returns once it and its guard are both dead,
    # which means that this node's ranks are gone. Those of the other nodes may not be.
    os.read(config.lifeline_fd, 1)
    deadline = time.monotonic() + config.patience
    while _count_clients(port) > 1 and time.monotonic() < deadline:  # one is `_store` itself
        time.sleep(POLL)
    os._exit(0)


def _load_natively() -> Any:
    """The server is all C++, and torch's Python takes four fifths of the import.

    torch does not promise that this works, and it can abort. So any failure ends the process
    without a word, and the agent starts another, which imports all of torch.
    """
    try:
        with _stderr_closed():
            spec = importlib.util.find_spec("torch")
            assert spec
            sys.modules["torch"] = importlib.util.module_from_spec(spec)
            sys.modules["torch.distributed"] = types.ModuleType("torch.distributed")
            native = importlib.import_module("torch._C")
            native._c10d_init()
            return native._distributed_c10d.TCPStore
    except Exception:
        os._exit(1)


def _import_whole() -> Any:
    return importlib.import_module("torch.distributed").TCPStore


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


def _count_clients(port: int) -> int:
    return sum(
        connection.status == psutil.CONN_ESTABLISHED and connection.laddr.port == port
        for connection in psutil.Process().net_connections("tcp")
    )
