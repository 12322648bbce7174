"""Which interfaces and adapters a variable chooses, by each library's own rules."""

from collections.abc import Sequence

from safelaunch_agent.model.set_up import (
    GLOO_INTERFACE,
    NCCL_ADAPTERS,
    NCCL_INTERFACE,
    Interface,
    NodeFacts,
    Port,
)


class NcclList:
    """Prefixes, each perhaps with `:PORT`. A first `^` excludes them, and `=` makes them exact."""

    def __init__(self, text: str) -> None:
        self.excludes, text = text.startswith("^"), text.removeprefix("^")
        self._is_exact, text = text.startswith("="), text.removeprefix("=")
        self.entries = [each for each in text.split(",") if each.partition(":")[0]]

    def chooses(self, name: str, port: int | None = None) -> bool:
        is_listed = not self.entries or any(self.matches(e, name, port) for e in self.entries)
        return is_listed != self.excludes

    def matches(self, entry: str, name: str, port: int | None) -> bool:
        prefix, own_port, *_ = *entry.split(":"), ""
        is_named = name == prefix if self._is_exact else name.startswith(prefix)
        return is_named and (port is None or own_port in ("", str(port)))


def gloos_names(node: NodeFacts) -> list[str]:
    """It needs every one, by its whole name. torch ignores a value of one letter."""
    text = node.variables.get(GLOO_INTERFACE, "")
    return list(filter(None, text.split(","))) if text[1:] else []


def nccls_interfaces(node: NodeFacts) -> Sequence[Interface]:
    """The ranks meet on the first that is running. Even `lo` counts, unless it is excluded."""
    chosen = NcclList(node.variables.get(NCCL_INTERFACE, ""))
    return [each for each in node.interfaces if chosen.chooses(each.name)]


def nccls_ports(node: NodeFacts) -> Sequence[Port]:
    """Those that it uses if they are active."""
    chosen = NcclList(node.variables.get(NCCL_ADAPTERS, ""))
    ports = node.ports if wants_rdma(node) else ()
    return [each for each in ports if chosen.chooses(each.adapter, each.number)]


def wants_rdma(node: NodeFacts) -> bool:
    return not rdma_switch(node)


def rdma_switch(node: NodeFacts) -> str:
    """The variable that turns it off, if one does."""
    if node.variables.get("NCCL_IB_DISABLE", "") not in ("", "0"):
        return "NCCL_IB_DISABLE"
    return "NCCL_NET" if node.variables.get("NCCL_NET", "").lower() == "socket" else ""
