"""Carries a node's connection to the head through the named port, where a firewall opens no other.

ZeroMQ cannot take over a connection, so each end passes the bytes on through loopback. Threads do
that, since a socket's last words are sent while the event loop waits for them.
"""

import contextlib
import socket
import threading

from safelaunch_agent.model.timeouts import TIME_TO_ANSWER
from safelaunch_agent.net import ip

OPENED = b"\xff"  # a store that has the port answers with a length of 0
CHUNK = 65536
NO_LUCK = OSError, RuntimeError  # the latter if no thread can be started


def open_to(head: tuple[str, int], request: bytes) -> tuple[str, int]:
    """On a node. Returns the address that stands in for the head's control port."""
    listener = ip.listen(0, "127.0.0.1")
    threading.Thread(target=_serve, args=(listener, head, request), daemon=True).start()
    return ip.own_address(listener)


def accept(caller: socket.socket, control: tuple[str, int]) -> None:
    """On the head. Takes `caller` over."""

    def connect() -> None:
        with contextlib.suppress(*NO_LUCK), caller, socket.create_connection(control) as inner:
            caller.setblocking(True)
            caller.sendall(OPENED)
            _join(caller, inner)

    with contextlib.suppress(RuntimeError):
        threading.Thread(target=connect, daemon=True).start()


def _serve(listener: socket.socket, head: tuple[str, int], request: bytes) -> None:
    def pass_on(inner: socket.socket) -> None:
        try:
            with inner, socket.create_connection(head, TIME_TO_ANSWER) as outer:
                outer.sendall(request)
                if outer.recv(1) == OPENED:
                    outer.settimeout(None)
                    _join(outer, inner)
        except ConnectionRefusedError:  # refuse too, by which the node knows that the head is gone
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
        except NO_LUCK:
            pass  # ZeroMQ tries again

    with listener, contextlib.suppress(OSError):
        while True:
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=pass_on, args=(listener.accept()[0],), daemon=True).start()


def _join(one: socket.socket, other: socket.socket) -> None:
    back = threading.Thread(target=_copy, args=(other, one), daemon=True)
    back.start()
    _copy(one, other)
    back.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(CHUNK):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)  # both ways, or a peer that never closes would hold us
