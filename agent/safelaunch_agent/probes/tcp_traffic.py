"""Bytes moved by each TCP socket, as `ss -ti` reads them. `/proc/PID/io` misses send and recv."""

import contextlib
import socket
import struct
from collections.abc import Iterator

NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
DUMP_REQUEST = 0x301
INET_DIAG_INFO = 2
INET_DIAG_REQ_BYTECODE = 1
JUMP, SOURCE_PORT_AT_LEAST, SOURCE_PORT_AT_MOST = 1, 2, 3
ALL_BUT_LISTENING = 0xFFFFFFFF & ~(1 << 10)

MESSAGE_HEADER = struct.Struct("=IHHII")
ATTRIBUTE_HEADER = struct.Struct("=HH")
REQUEST = struct.Struct("=BBBxI48x")  # inet_diag_req_v2
REPLY = struct.Struct("=60xI4xI")  # inet_diag_msg: idiag_wqueue, idiag_inode
BYTE_COUNTS = struct.Struct("=120xQQ")  # tcp_info: bytes_acked, bytes_received
OPERATION = struct.Struct("=BBH")  # inet_diag_bc_op: a test, and how far to jump on yes and on no

# The head's and the store's. Each has a socket for every node or rank, and none is a rank's own.
served_ports: set[int] = set()


def bytes_by_inode() -> dict[int, tuple[int, int]]:
    """For each socket, the bytes that it has moved, and those that it still has to."""
    totals = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError):
            for reply in _dump(family):
                queued, inode = REPLY.unpack_from(reply)
                for kind, value in _records(reply[REPLY.size :], ATTRIBUTE_HEADER):
                    if kind == INET_DIAG_INFO and len(value) >= BYTE_COUNTS.size:
                        totals[inode] = sum(BYTE_COUNTS.unpack_from(value)), queued
    return totals


def _dump(family: int) -> Iterator[bytes]:
    request = REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), ALL_BUT_LISTENING)
    if program := _filter_out(served_ports):
        size = ATTRIBUTE_HEADER.size + len(program)
        request += ATTRIBUTE_HEADER.pack(size, INET_DIAG_REQ_BYTECODE) + program
    length = MESSAGE_HEADER.size + len(request)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel:
        kernel.send(MESSAGE_HEADER.pack(length, SOCK_DIAG_BY_FAMILY, DUMP_REQUEST, 0, 0) + request)
        while True:
            for kind, reply in _records(kernel.recv(65536), MESSAGE_HEADER):
                if kind != SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                yield reply


def _filter_out(ports: set[int]) -> bytes:
    """A program for the kernel, which drops a socket if that jumps past its end."""
    program = b""
    for port in tuple(ports):
        operations = [
            *((SOURCE_PORT_AT_LEAST, 8, 20), (0, 0, port)),
            *((SOURCE_PORT_AT_MOST, 8, 12), (0, 0, port)),
            (JUMP, 4, len(program) + 8),
        ]
        program = b"".join(OPERATION.pack(*each) for each in operations) + program
    return program


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Messages and attributes alike begin with their length and kind, and are padded to four."""
    offset = 0
    while offset + header.size <= len(data):
        length, kind = header.unpack_from(data, offset)[:2]
        yield kind, data[offset + header.size : offset + length]
        offset += (max(length, header.size) + 3) & ~3
