"""Follows a node's links through one attempt: which go down, count errors or are passed over."""

from collections.abc import Iterable

from msgspec.structs import replace

from safelaunch_agent.model.set_up import LinkTrouble
from safelaunch_agent.probes import fabric, procfs, tcp_traffic

LEAST_RATE = 2**20  # bytes a second, in each direction: a download or a save goes only one way
STANDS_STILL = 0.01  # of what Ethernet moves
LOOKS_IN_A_ROW = 2


class LinkWatch:
    """Each call blocks: an adapter's firmware answers for its counters."""

    def __init__(self, now: float) -> None:
        self._last, self._looked_at = fabric.link_counters(), now
        self._were_up = {name for name, each in self._last.items() if each.is_up}
        self._troubles: dict[str, LinkTrouble] = {}
        self._sockets: dict[int, int] = {}  # the ranks', with their bytes at the last look
        self._suspicious_looks = 0
        self.ethernet_rate = 0.0  # once InfiniBand has been seen to be passed over

    @property
    def troubles(self) -> tuple[LinkTrouble, ...]:
        return tuple(self._troubles.values())

    def look(self, now: float, nccls_pids: Iterable[int]) -> None:
        links, before, seconds = fabric.link_counters(), self._last, now - self._looked_at
        gone = fabric.LinkCounters(False, 0, 0, 0)
        for name in self._were_up:
            self._compare(name, before.get(name, gone), links.get(name, gone), now)
        self._last, self._looked_at = links, now
        moved = {n: each.moved - before[n].moved for n, each in links.items() if n in before}
        on_infiniband = [moved[n] for n in moved if links[n].is_infiniband and links[n].is_up]
        on_ethernet = max((moved[n] for n in moved if ":" not in n), default=0)
        is_passed_over = (
            bool(on_infiniband)
            and on_ethernet > LEAST_RATE * seconds
            and sum(on_infiniband) < STANDS_STILL * on_ethernet
            and not self.ethernet_rate
            and self._moved_by(nccls_pids) > on_ethernet  # which counts both directions
        )
        self._suspicious_looks = self._suspicious_looks + 1 if is_passed_over else 0
        if self._suspicious_looks >= LOOKS_IN_A_ROW:
            self.ethernet_rate = on_ethernet / seconds

    def _compare(
        self, name: str, before: fabric.LinkCounters, after: fabric.LinkCounters, now: float
    ) -> None:
        known = self._troubles.get(name, LinkTrouble(name))
        # A counter stops at its largest value, or is reset by the fabric's manager.
        went_down = max(after.went_down - before.went_down, before.is_up and not after.is_up)
        if went_down:
            known = replace(known, went_down=known.went_down + went_down, went_down_at=now)
        if (errors := after.errors - before.errors) > 0:
            known = replace(known, errors=known.errors + errors, errors_at=now)
        if known.went_down or known.errors:
            self._troubles[name] = replace(known, is_down=not after.is_up)

    def _moved_by(self, pids: Iterable[int]) -> int:
        """Through their own TCP sockets. The interface counts other jobs' traffic too."""
        descriptors = ((pid, each) for pid in pids for each in procfs.numbered_entries(pid, "fd"))
        inodes = {procfs.pipe_or_socket_inode(*each) for each in descriptors}
        totals = tcp_traffic.bytes_by_inode() if inodes else {}
        before, self._sockets = self._sockets, {n: e[0] for n, e in totals.items() if n in inodes}
        return sum(count - before.get(inode, 0) for inode, count in self._sockets.items())
