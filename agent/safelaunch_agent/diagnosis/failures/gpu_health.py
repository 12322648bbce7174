"""Judges what NVML says: whose GPU it is, whether it is fit, and what it adds to a root cause."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from safelaunch_agent.model.gpu_faults import EXCLUDE, NODES
from safelaunch_agent.model.gpus import Gpu
from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.wording import numbered, printable, some_of

GPUS_SHOWN = 4
SHARED_ON_PURPOSE = "nvidia-cuda-mps"
PROGRAMS_XIDS = {
    13: "a kernel's exception",
    31: "an illegal address",
    43: "a fault that stopped the program",
    45: "a clean-up after an abort",
    68: "a decoder's exception",
    109: "a context switch that timed out",
}
NODES_XIDS = {
    48: "a double-bit ECC error",
    63: "memory that is to be remapped",
    64: "memory that cannot be remapped",
    74: "an NVLink error",
    79: "it fell off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "its firmware timed out",
    120: "its firmware failed",
}


def assign(
    gpus: Sequence[Gpu], visible: str | None, pids: Mapping[int, Collection[int]]
) -> list[Gpu]:
    """Those that `CUDA_VISIBLE_DEVICES` shows, each with its ranks.

    `pids` has each rank's processes, in the order of LOCAL_RANK. That order decides where NVML does
    not list them: for a rank that has ended or not begun, and in a container.
    """
    names = [str(n) for n in range(len(gpus))] if visible is None else visible.split(",")
    shown = [_find(gpus, name.strip()) for name in names]
    ranks: dict[int, list[int]] = {gpu.index: [] for gpu in shown if gpu}
    for local_rank, (rank, own) in enumerate(pids.items()):
        used = [(user.memory, gpu.index) for gpu in gpus for user in gpu.users if user.pid in own]
        if used:  # a stray context on GPU 0 is the smaller one
            ranks.setdefault(max(used)[1], []).append(rank)
        elif usual := shown[local_rank % len(shown)] if shown else None:
            ranks[usual.index].append(rank)
    return [replace(gpu, ranks=tuple(ranks[gpu.index])) for gpu in gpus if gpu.index in ranks]


def _find(gpus: Sequence[Gpu], name: str) -> Gpu | None:
    if name.isdecimal():
        return gpus[int(name)] if int(name) < len(gpus) else None
    return next((gpu for gpu in gpus if name and gpu.uuid.startswith(name)), None)


def find_unfit(gpus: Sequence[Gpu]) -> Iterator[str]:
    """For the check, before any rank has started. Each comes with its mend."""
    for gpu in gpus:
        others = [user for user in gpu.users if not user.name.startswith(SHARED_ON_PURPOSE)]
        if damage := [*_breakdowns(gpu), *_memory_errors(gpu)]:
            yield f"{_name(gpu)} {' and '.join(damage)}; {EXCLUDE}"
        elif others and gpu.ranks:
            who = some_of(f"pid {user.pid} {printable(user.name)}".strip() for user in others)
            held = f"{sum(user.memory for user in others) >> 20} MiB"
            yield f"{_name(gpu)} is held by {who}, with {held}; end that, or use another node"


def add_to(cause: Incident, nodes: Sequence[NodeSnapshot]) -> Incident:
    """The blamed rank's GPU is always described; any other, if the node is at fault there."""
    blamed = set(cause.suspects if cause.rank is None else [cause.rank])
    found = [
        (node.host, gpu)
        for node in nodes
        for gpu in node.status.gpus
        if cause.rank in gpu.ranks or _is_broken(gpu) or (blamed & {*gpu.ranks} and _signs(gpu))
    ]
    found.sort(key=lambda pair: (cause.rank not in pair[1].ranks, not _is_broken(pair[1])))
    lines = [
        f"{_name(gpu)} on {host}{_owners(gpu)}: {'; '.join(_signs(gpu)) or 'NVML sees no fault'}"
        for host, gpu in found[:GPUS_SHOWN]
    ]
    hosts = dict.fromkeys(node.host for node in nodes if describe_breakdown(node.status.gpus))
    advice = f"{NODES}: exclude {some_of(hosts)} (--exclude), and tell its administrator"
    return replace(
        cause, details=(*cause.details, *lines), advice=advice if hosts else cause.advice
    )


def describe_breakdown(gpus: Sequence[Gpu]) -> str:
    """Of the first that is broken and that the job uses; empty if there is none."""
    broken = (gpu for gpu in gpus if gpu.ranks and _is_broken(gpu))
    return next((f"{_name(gpu)}: {'; '.join(_signs(gpu))}" for gpu in broken), "")


def _name(gpu: Gpu) -> str:
    return f"GPU {gpu.index} ({gpu.bus_id})" if gpu.bus_id else f"GPU {gpu.index}"


def _owners(gpu: Gpu) -> str:
    return f", of {numbered('rank', gpu.ranks)}" if gpu.ranks else ""


def _is_broken(gpu: Gpu) -> bool:
    """Memory errors that are merely counted may be from before the job."""
    return bool(_breakdowns(gpu)) or any(xid in NODES_XIDS for xid in gpu.xids)


def _signs(gpu: Gpu) -> list[str]:
    slowed = [f"is slowed down by {' and '.join(gpu.slowdowns)}"] if gpu.slowdowns else []
    states = [*_breakdowns(gpu), *_memory_errors(gpu), *slowed]
    return [*map(_describe_xid, gpu.xids), *(f"it {each}" for each in states)]


def _breakdowns(gpu: Gpu) -> list[str]:
    return [
        text
        for text, applies in [
            ("is lost", gpu.lost),
            ("does not answer", gpu.silent),
            ("needs a reset", gpu.needs_reset),
            ("has failed to remap faulty memory", gpu.remap_failed),
        ]
        if applies
    ]


def _memory_errors(gpu: Gpu) -> list[str]:
    count = gpu.uncorrected_errors
    return [f"has {count} uncorrected ECC error(s)"] if count else []


def _describe_xid(xid: int) -> str:
    if xid in PROGRAMS_XIDS:
        return f"Xid {xid} ({PROGRAMS_XIDS[xid]}, usually the program's fault)"
    return f"Xid {xid} ({NODES_XIDS[xid]})" if xid in NODES_XIDS else f"Xid {xid}"
