"""Names, addresses and listening sockets."""

import errno
import ipaddress
import os
import socket
import struct

import psutil

BACKLOG = 65535  # the kernel cuts it down to somaxconn


def resolve(host: str) -> list[str]:
    """Blocks, perhaps for long."""
    entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in entries))


def plain(address: str) -> str:
    """Undo the mapping that a dual-stack socket applies to IPv4 addresses."""
    return address.removeprefix("::ffff:") if "." in address else address


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None


def interface_towards(address: str) -> str | None:
    own = address_towards(address)
    return interface_of(own) if own else None


def address_towards(address: str) -> str | None:
    """Connecting a datagram socket picks the route, and sends nothing."""
    try:
        family, *_, target = socket.getaddrinfo(address, 9, flags=socket.AI_NUMERICHOST)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0].partition("%")[0])
    except OSError:
        return None


def is_local(address: str) -> bool:
    return is_loopback(address) or address in ("0.0.0.0", "::") or bool(interface_of(address))


def listen(port: int, only_on: str | None = None) -> socket.socket:
    if only_on:
        family = socket.AF_INET6 if ":" in only_on else socket.AF_INET
        return socket.create_server((only_on, port), family=family, backlog=BACKLOG)
    if socket.has_dualstack_ipv6():
        return socket.create_server(
            ("::", port), family=socket.AF_INET6, backlog=BACKLOG, dualstack_ipv6=True
        )
    return socket.create_server(("0.0.0.0", port), backlog=BACKLOG)


def is_crowded(listener_fd: int) -> bool:
    """Whether its backlog is a quarter full."""
    with socket.socket(fileno=os.dup(listener_fd)) as listener:
        info = listener.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 32)
    waiting, room = struct.unpack_from("=II", info, 24)
    return bool(4 * waiting > room)


def is_busy(error: OSError) -> bool:
    return error.errno == errno.EADDRINUSE


def own_address(listener: socket.socket) -> tuple[str, int]:
    """Where a process on this machine reaches the listener."""
    address, port = listener.getsockname()[:2]
    return "127.0.0.1" if address in ("::", "0.0.0.0") else address, port


def port_of(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])


def loopback_for(host: str) -> str:
    try:
        return host if is_loopback(host) else "127.0.0.1"
    except ValueError:
        return "127.0.0.1"
