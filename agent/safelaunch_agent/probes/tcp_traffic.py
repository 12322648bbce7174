"""Bytes moved by each TCP socket, as `ss -ti` reads them. `/proc/PID/io` misses send and recv."""

import contextlib
import socket
import struct
from collections.abc import Iterator

from safelaunch_agent.probes import sock_diag
from safelaunch_agent.probes.sock_diag import ATTRIBUTE_HEADER

INET_DIAG_INFO = 2
INET_DIAG_REQ_BYTECODE = 1
JUMP, SOURCE_PORT_AT_LEAST, SOURCE_PORT_AT_MOST = 1, 2, 3
ALL_BUT_LISTENING = sock_diag.ALL_STATES & ~(1 << sock_diag.LISTENING)

REQUEST = struct.Struct("=BBBxI48x")  # inet_diag_req_v2
REPLY = struct.Struct("=60xI4xI")  # inet_diag_msg: idiag_wqueue, idiag_inode
BYTE_COUNTS = struct.Struct("=120xQQ")  # tcp_info: bytes_acked, bytes_received
OPERATION = struct.Struct("=BBH")  # inet_diag_bc_op: a test, and how far to jump on yes and on no

# The head's and the store's. Each has a socket for every node or rank, and none is a rank's own.
served_ports: set[int] = set()


def bytes_by_inode() -> dict[int, tuple[int, int]]:
    """For each socket, the bytes that it has moved, and those that it still has to."""
    totals = {}
    for reply in dump(ALL_BUT_LISTENING):
        queued, inode = REPLY.unpack_from(reply)
        info = sock_diag.attributes(reply[REPLY.size :]).get(INET_DIAG_INFO, b"")
        if len(info) >= BYTE_COUNTS.size:
            totals[inode] = sum(BYTE_COUNTS.unpack_from(info)), queued
    return totals


def dump(states: int) -> Iterator[bytes]:
    for family in (socket.AF_INET, socket.AF_INET6):
        request = REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), states)
        if program := _filter_out(served_ports):
            size = ATTRIBUTE_HEADER.size + len(program)
            request += ATTRIBUTE_HEADER.pack(size, INET_DIAG_REQ_BYTECODE) + program
        with contextlib.suppress(OSError):
            yield from sock_diag.dump(request)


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
