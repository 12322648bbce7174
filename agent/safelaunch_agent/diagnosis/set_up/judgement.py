"""Finds the flaws in a job's set-up. A rule looks at one node, or sets it beside the others."""

import ipaddress
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from safelaunch_agent.diagnosis.set_up import names
from safelaunch_agent.model.set_up import (
    DRIVER,
    GLOO_INTERFACE,
    NCCL_ADAPTERS,
    NCCL_INTERFACE,
    CheckedFacts,
    Flaw,
    FlawKind,
    NodeFacts,
)

T = TypeVar("T")

LONGEST_TMPDIR = 75  # multiprocessing adds 32 bytes, and a socket's path has room for 107
SMALLEST_MEMLOCK = 2**30  # NCCL pins several MiB for each channel and peer
SMALLEST_SHM = 64 * 2**20  # what a container gets unless somebody thinks of it
FEWEST_DESCRIPTORS = 1024
# Nodes often have their own, so it takes a majority to make one of them odd.
OFTEN_OWN = re.compile(r"_(FILE|ADDR|HOSTID|IFNAME|HCA|GID_INDEX)$")


class Case(NamedTuple):
    """A flaw on one node."""

    node: int
    kind: FlawKind
    subject: str = ""
    own: object = ""
    usual: object = ""


def judge(nodes: Sequence[NodeFacts], checked: Sequence[CheckedFacts] = ()) -> list[Flaw]:
    """`checked` has an entry for each node, or none."""
    cases = [*_find_unusable(nodes), *_find_waste(nodes), *_find_bad_ports(nodes)]
    # A node that is named for a variable or for its GPUs is not named again for differing in them.
    named = {(each.node, each.subject or each.kind) for each in cases}
    cases += (
        each
        for each in _find_differences(nodes)
        if (each.node, FlawKind.IDLE_GPUS if each.kind is FlawKind.GPU_COUNT else each.subject)
        not in named
    )
    return fold([*cases, *_find_unfit(nodes, checked)], nodes)


def fold(cases: Iterable[Case], nodes: Sequence[NodeFacts]) -> list[Flaw]:
    alike: dict[tuple[FlawKind, str], list[Case]] = {}
    for case in cases:
        alike.setdefault((case.kind, case.subject), []).append(case)
    return [
        Flaw(
            first.kind,
            places := tuple(dict.fromkeys(each.node for each in (first, *rest))),
            tuple(dict.fromkeys(nodes[each].host for each in places)),
            first.subject,
            str(first.own),
            str(first.usual),
        )
        for first, *rest in alike.values()
    ]


def _commonest(values: Iterable[T]) -> T | None:
    """In a tie, the first node's."""
    return next((value for value, _ in Counter(values).most_common(1)), None)


def _odd(kind: FlawKind, subject: str, values: Mapping[int, object]) -> Iterator[Case]:
    usual = _commonest(values.values())
    return (Case(node, kind, subject, own, usual) for node, own in values.items() if own != usual)


def _find_differences(nodes: Sequence[NodeFacts]) -> Iterator[Case]:
    each_node = list(enumerate(nodes))
    scripts: dict[str, dict[int, object]] = {}  # by name, since roles may each have their own
    for index, node in each_node:
        if node.script_digest:
            scripts.setdefault(node.script.rpartition("/")[2], {})[index] = node.script_digest
    for digests in scripts.values():
        for case in _odd(FlawKind.SCRIPT, "", digests):
            yield case._replace(subject=nodes[case.node].script)
    for name in dict.fromkeys(name for node in nodes for name in node.versions):
        versions = {n: node.versions[name] for n, node in each_node if name in node.versions}
        yield from _odd(FlawKind.DRIVER if name == DRIVER else FlawKind.VERSION, name, versions)
    yield from _odd(FlawKind.GPU_COUNT, "", {n: node.gpus for n, node in each_node})
    kinds = {n: " and ".join(e.gpu_kinds) for n, e in each_node if e.gpus and e.gpu_kinds}
    yield from _odd(FlawKind.GPU_KIND, "", kinds)
    for name in dict.fromkeys(name for node in nodes for name in node.variables):
        values = {n: node.variables.get(name, "") for n, node in each_node}
        odd = list(_odd(FlawKind.VARIABLE, name, values))
        if 2 * len(odd) < len(nodes) or not OFTEN_OWN.search(name):
            yield from odd


def _find_unusable(nodes: Sequence[NodeFacts]) -> Iterator[Case]:
    is_spread = len({node.network for node in nodes}) > 1
    owners = {(a, e.network) for e in nodes for each in e.interfaces for a in each.addresses}
    # As docker0's is, an address that two machines have leads to neither.
    networks = Counter(address for address, _ in owners)
    heads = {node.head_address for node in nodes}
    for index, node in enumerate(nodes):
        ours = {node.address} if node.address else heads
        way = next((each.name for each in node.interfaces if ours & {*each.addresses}), "")
        by_name = {each.name: each for each in node.interfaces}
        chosen = [(GLOO_INTERFACE, name) for name in names.gloos_names(node)]
        if pattern := node.variables.get(NCCL_INTERFACE):
            matches = sorted(names.nccls_interfaces(node), key=lambda each: not each.is_running)
            chosen.append((NCCL_INTERFACE, matches[0].name if matches else ""))
        for variable, name in chosen:
            if not (interface := by_name.get(name)):
                yield Case(index, FlawKind.NO_INTERFACE, variable, name or pattern, way)
            elif not interface.is_running and (is_spread or variable == NCCL_INTERFACE):
                yield Case(index, FlawKind.INTERFACE_DOWN, variable, name, way)
            elif is_spread and (
                _is_loopback(first := interface.addresses[0]) or networks[first] > 1
            ):
                own = f"{name} ({first})"
                yield Case(index, FlawKind.INTERFACE_LEADS_NOWHERE, variable, own, way)
        if missing := _missing_adapters(node):
            active = ",".join(dict.fromkeys(each.adapter for each in node.ports if each.is_active))
            yield Case(index, FlawKind.NO_ADAPTER, NCCL_ADAPTERS, missing, active)
        if node.tmpdir_length > LONGEST_TMPDIR:
            yield Case(index, FlawKind.LONG_TMPDIR, "", node.tmpdir_length, LONGEST_TMPDIR)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _missing_adapters(node: NodeFacts) -> str:
    """The whole list if it leaves no port. Else single adapters: `mlx4` is only an alternative."""
    if not (text := node.variables.get(NCCL_ADAPTERS)) or not names.wants_rdma(node):
        return ""
    listed = names.NcclList(text)
    if not any(each.is_active for each in names.nccls_ports(node)):
        leaves_none_of_none = listed.excludes and not any(each.is_active for each in node.ports)
        return "" if leaves_none_of_none else text
    return ",".join(
        entry
        for entry in listed.entries
        if not listed.excludes and re.search(r"_\d", entry)
        if not any(listed.matches(entry, each.adapter, each.number) for each in node.ports)
    )


def _find_waste(nodes: Sequence[NodeFacts]) -> Iterator[Case]:
    for index, node in enumerate(nodes):
        if not (held := node.holding):
            continue
        if node.cpus < min(node.ranks, node.machines_cpus):
            kind = FlawKind.BOUND_TO_FEW_CPUS if held.cpus >= node.ranks else FlawKind.FEW_CPUS
            yield Case(index, kind, "", node.cpus, node.ranks)
        if held.gpus > node.ranks:
            yield Case(index, FlawKind.IDLE_GPUS, "", held.gpus, node.ranks)


def _find_bad_ports(nodes: Sequence[NodeFacts]) -> Iterator[Case]:
    """Most machines have ports with no cable. So a port counts if half of the nodes use theirs."""
    ports = [{each.name: each for each in names.nccls_ports(node)} for node in nodes]
    active = [{name: each for name, each in own.items() if each.is_active} for own in ports]
    rates: dict[str, list[float]] = {}
    for own in active:
        for name, port in own.items():
            rates.setdefault(name, []).append(port.rate)
    usual = {n: sorted(e)[len(e) // 2] for n, e in rates.items() if 2 * len(e) >= len(nodes)}
    usual_count = sorted(map(len, active))[len(nodes) // 2] if nodes else 0
    for index, node in enumerate(nodes):
        own, has_fewer = active[index], len(active[index]) < usual_count
        for name, rate in usual.items():
            if name in own and 0 < own[name].rate < rate:
                yield Case(index, FlawKind.PORT_SLOW, name, f"{own[name].rate:g}", f"{rate:g}")
            elif name in ports[index] and name not in own and has_fewer:
                yield Case(index, FlawKind.PORT_DOWN, name, ports[index][name].state)
            elif name not in own and has_fewer and own.keys() <= usual.keys():
                is_left_out = any(each.name == name for each in node.ports)  # by a variable
                yield from [] if is_left_out else [Case(index, FlawKind.PORT_MISSING, name)]
        # Many an Ethernet card could do RDMA, and is not meant to.
        is_meant = NCCL_ADAPTERS in node.variables or any(e.is_infiniband for e in own.values())
        if nodes[1:] and node.gpus and own and is_meant:
            if not node.has_verbs:
                yield Case(index, FlawKind.NO_VERBS)
            elif node.memlock is not None and node.memlock < SMALLEST_MEMLOCK:
                yield Case(index, FlawKind.LOW_MEMLOCK, "", node.memlock)


def _find_unfit(nodes: Sequence[NodeFacts], checked: Sequence[CheckedFacts]) -> Iterator[Case]:
    some_have_gpus = any(each.gpus for each in checked)
    witnesses = _commonest(each.witnesses for each in checked if each.witnesses)
    for index, (node, own) in enumerate(zip(nodes, checked, strict=False)):
        if node.script and node.script_digest is None:
            yield Case(index, FlawKind.NO_SCRIPT, node.script)
        if some_have_gpus and own.gpus < own.sharers:
            yield Case(index, FlawKind.FEW_GPUS, "", own.gpus, own.sharers)
        if own.shm_free <= SMALLEST_SHM:
            yield Case(index, FlawKind.SMALL_SHM, "", own.shm_free >> 20)
        if own.descriptors < FEWEST_DESCRIPTORS:
            yield Case(index, FlawKind.FEW_DESCRIPTORS, "", own.descriptors, FEWEST_DESCRIPTORS)
        if own.unreachable:
            yield Case(index, FlawKind.UNREACHABLE, "", own.unreachable)
        if own.unwritable:
            yield Case(index, FlawKind.UNWRITABLE, own.checkpoint_dir, own.unwritable)
        elif witnesses and own.witnesses != witnesses:
            yield Case(index, FlawKind.UNSHARED, own.checkpoint_dir)
