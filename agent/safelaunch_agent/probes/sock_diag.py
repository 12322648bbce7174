"""Asks the kernel about its sockets, as `ss` does. See sock_diag(7)."""

import socket
import struct
from collections.abc import Iterator

NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
DUMP_REQUEST = 0x301
ALL_STATES, LISTENING = 0xFFFFFFFF, 10

MESSAGE_HEADER = struct.Struct("=IHHII")
ATTRIBUTE_HEADER = struct.Struct("=HH")


def dump(request: bytes) -> Iterator[bytes]:
    length = MESSAGE_HEADER.size + len(request)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel:
        kernel.send(MESSAGE_HEADER.pack(length, SOCK_DIAG_BY_FAMILY, DUMP_REQUEST, 0, 0) + request)
        while True:
            for kind, reply in _records(kernel.recv(65536), MESSAGE_HEADER):
                if kind != SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                yield reply


def attributes(data: bytes) -> dict[int, bytes]:
    return dict(_records(data, ATTRIBUTE_HEADER))


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Messages and attributes alike begin with their length and kind, and are padded to four."""
    offset = 0
    while offset + header.size <= len(data):
        length, kind = header.unpack_from(data, offset)[:2]
        yield kind, data[offset + header.size : offset + length]
        offset += (max(length, header.size) + 3) & ~3
