"""Reads RDMA ports and network interfaces, as the kernel's sysfs-class-* pages describe them."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from safelaunch_agent.model.set_up import Interface, Port
from safelaunch_agent.probes import procfs

ADAPTERS, INTERFACES = Path("/sys/class/infiniband"), Path("/sys/class/net")
VERBS = Path("/dev/infiniband")
PORT_ERRORS = ("symbol_error", "port_rcv_errors", "link_error_recovery")
BYTES_PER_WORD = 4  # in which a port counts its data
FAMILIES = (socket.AF_INET, socket.AF_INET6)
ETHERNET = 1  # ARPHRD_ETHER


class LinkCounters(NamedTuple):
    is_up: bool
    went_down: int
    errors: int
    moved: int  # bytes, in whichever direction has had fewer
    is_infiniband: bool = False


def ports() -> tuple[Port, ...]:
    return tuple(port for port, _ in _ports())


def has_verbs() -> bool:
    return any(VERBS.glob("uverbs*"))


def interfaces() -> tuple[Interface, ...]:
    """Those that have an address, in the order in which NCCL and gloo come upon them."""
    states, found = psutil.net_if_stats(), []
    for name, entries in psutil.net_if_addrs().items():
        own = (each for each in entries if each.family in FAMILIES)
        if addresses := tuple(each.address.partition("%")[0] for each in own):
            found.append(Interface(name, addresses, name not in states or states[name].isup))
    return tuple(found)


def link_counters() -> dict[str, LinkCounters]:
    """Of the ports, and of the Ethernet interfaces that have an address."""
    links = {}
    for port, folder in _ports():
        counters = folder / "counters"
        links[port.name] = LinkCounters(
            port.is_active,
            _number(counters / "link_downed"),
            sum(_number(counters / each) for each in PORT_ERRORS),
            BYTES_PER_WORD * _number(counters / "port_xmit_data"),
            port.is_infiniband,
        )
    for name, entries in psutil.net_if_addrs().items():
        folder, traffic = INTERFACES / name, INTERFACES / name / "statistics"
        # Each container's veth has a link-local address, and comes and goes.
        routable = (e.family in FAMILIES and not e.address.startswith("fe80") for e in entries)
        if any(routable) and _number(folder / "type") == ETHERNET and not _is_bridge(folder):
            links[name] = LinkCounters(
                _number(folder / "carrier") == 1,
                _number(folder / "carrier_down_count"),
                _number(traffic / "rx_errors") + _number(traffic / "tx_errors"),
                min(_number(traffic / "rx_bytes"), _number(traffic / "tx_bytes")),
            )
    return links


def _is_bridge(folder: Path) -> bool:
    """docker0 loses its carrier whenever its last container ends."""
    return (folder / "bridge").is_dir()


def _ports() -> Iterator[tuple[Port, Path]]:
    """As NCCL does, it leaves out other kinds, such as AWS's EFA."""
    for folder in sorted(ADAPTERS.glob("*/ports/[0-9]*")):
        layer = read_text(folder / "link_layer")
        if layer in ("InfiniBand", "Ethernet"):
            with contextlib.suppress(ValueError):
                state = read_text(folder / "state").rpartition(" ")[2]  # "4: ACTIVE"
                rate = read_text(folder / "rate").partition(" ")[0]  # "400 Gb/sec (4X NDR)"
                adapter, number = folder.parts[-3], int(folder.name)
                yield Port(adapter, number, state, float(rate or 0), layer == "InfiniBand"), folder


def read_text(path: Path) -> str:
    return procfs.read_file(path).strip()


def _number(path: Path) -> int:
    return procfs.read_number(path) or 0
