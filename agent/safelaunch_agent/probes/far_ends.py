"""Finds who holds the other end of a pipe, a socket or a lock: a given process, or not."""

import contextlib
import os
import re
import socket
import stat
import struct
from collections.abc import Iterable
from functools import cached_property

from safelaunch_agent.diagnosis.ranks.wakers import Waker
from safelaunch_agent.probes import procfs, sock_diag, tcp_traffic

UNIX_REQUEST = struct.Struct("=B3xI4xI8x")  # unix_diag_req: family, states, what to show
UNIX_REPLY = struct.Struct("=2xBxI8x")  # unix_diag_msg: state, inode
SHOW_PEER, UNIX_DIAG_PEER = 4, 2
TCP_REPLY = struct.Struct("=BB2x2s2s16s16s28xI")  # inet_diag_msg: family, state, both ends, inode
MAPPED_IPV4 = bytes(10) + b"\xff\xff"
WITHIN_PROCESS = ("anon_inode:[eventfd]", "anon_inode:[signalfd]")
LASTING_FILE = re.compile(r"/(?!dev/(?!shm/)|proc/|sys/|.* \(deleted\)$)")
WRITE_LOCK = re.compile(r"\d+: (\w+ +\w+ +WRITE \S+ \w+:\w+:(\d+) .*)")  # and its file's inode

Peers = dict[str, str | None]  # for each socket the one at its other end, or None if it listens


class FarEnds:
    """As of one moment. Nothing is read until it is needed."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._pids = list(pids)

    def waker_of(self, pid: int, descriptor: int) -> Waker:
        target = procfs.target_of(pid, descriptor)
        if target in WITHIN_PROCESS:
            return Waker.THREAD
        if target == "anon_inode:[eventpoll]":
            lines = procfs.read(pid, "fdinfo", descriptor).splitlines()
            watched = (int(line.split()[1]) for line in lines if line.startswith("tfd:"))
            others = (each for each in watched if procfs.target_of(pid, each) != target)
            return max((self.waker_of(pid, each) for each in others), default=Waker.THREAD)
        if target.startswith("pipe:"):  # a named one shows as its path, which anybody may open
            far_end = target, not _is_writable(pid, descriptor)
        elif target in self._peers:
            if (peer := self._peers[target]) is None:
                return Waker.CLIENT
            far_end = peer, True
        else:
            return Waker.PROCESS if target == "anon_inode:[pidfd]" else Waker.OUTSIDE
        return Waker.PROCESS if far_end in self._held else Waker.OUTSIDE

    def is_locked_out(self, pid: int) -> bool:
        """Whether an outsider has locked a file that it has open."""
        inodes = (procfs.fields(pid, "fdinfo", each).get("ino") for each in _files(pid))
        return any(each in self._locked_by_outsiders for each in inodes)

    @cached_property
    def _locked_by_outsiders(self) -> set[str]:
        """Inodes without their device, which only a stat would give, and that may hang on NFS."""
        locks = set(WRITE_LOCK.findall(procfs.read("locks")))
        for pid in self._pids:  # the pid in a lock's line need not be its present holder's
            for descriptor in _files(pid):
                locks -= set(WRITE_LOCK.findall(procfs.read(pid, "fdinfo", descriptor)))
        return {inode for _, inode in locks}

    @cached_property
    def _held(self) -> set[tuple[str, bool]]:
        return {
            (procfs.target_of(pid, descriptor), _is_writable(pid, descriptor))
            for pid in self._pids
            for descriptor in procfs.numbered_entries(pid, "fd")
        }

    @cached_property
    def _peers(self) -> Peers:
        return _unix_peers() | _tcp_peers()


def files_written_by(pid: int) -> set[str]:
    return {path for descriptor, path in _files(pid).items() if _is_writable(pid, descriptor)}


def _files(pid: int) -> dict[int, str]:
    """Those that it has open, and that outlast it."""
    paths = {each: procfs.target_of(pid, each) for each in procfs.numbered_entries(pid, "fd")}
    return {each: path for each, path in paths.items() if LASTING_FILE.match(path)}


def _is_writable(pid: int, descriptor: int) -> bool:
    try:
        return bool(os.lstat(f"/proc/{pid}/fd/{descriptor}").st_mode & stat.S_IWUSR)
    except OSError:
        return False


def _unix_peers() -> Peers:
    peers: Peers = {}
    request = UNIX_REQUEST.pack(socket.AF_UNIX, sock_diag.ALL_STATES, SHOW_PEER)
    with contextlib.suppress(OSError):
        for reply in sock_diag.dump(request):
            state, inode = UNIX_REPLY.unpack_from(reply)
            if state == sock_diag.LISTENING:
                peers[_target(inode)] = None
            elif peer := sock_diag.attributes(reply[UNIX_REPLY.size :]).get(UNIX_DIAG_PEER):
                peers[_target(inode)] = _target(*struct.unpack("=I", peer))
    return peers


def _tcp_peers() -> Peers:
    peers: Peers = {}
    by_ends = {}
    for reply in tcp_traffic.dump(sock_diag.ALL_STATES):
        family, state, port, far_port, host, far_host, inode = TCP_REPLY.unpack_from(reply)
        if family == socket.AF_INET:
            host, far_host = MAPPED_IPV4 + host[:4], MAPPED_IPV4 + far_host[:4]
        if state == sock_diag.LISTENING:
            peers[_target(inode)] = None
        else:
            by_ends[host + port, far_host + far_port] = _target(inode)
    return peers | {each: by_ends.get((far, near), "") for (near, far), each in by_ends.items()}


def _target(inode: int) -> str:
    return f"socket:[{inode}]"
