"""Judges a GPU: whose it is, whether it is fit, and what it adds to a root cause."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from safelaunch_agent.model import xids
from safelaunch_agent.model.gpu_faults import EXCLUDE, NODES
from safelaunch_agent.model.gpus import Gpu
from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.visible_gpus import Visibility
from safelaunch_agent.model.wording import advise_excluding, numbered, printable, some_of

GPUS_SHOWN = 4
SHARED_ON_PURPOSE = "nvidia-cuda-mps"


def assign(
    gpus: Sequence[Gpu],
    shared: Visibility,
    own: Sequence[Visibility],
    pids: Mapping[int, Collection[int]],
) -> list[Gpu]:
    """Those that the job sees, each with its ranks. `own` is empty unless each rank has its own.

    `pids` has each rank's processes, in the order of LOCAL_RANK. The variables decide where no GPU
    lists them: for a rank that has ended or not begun, and in a container.
    """
    uuids = [gpu.uuid for gpu in gpus]
    shown = shared.shown(uuids)
    ranks: dict[int, list[int]] = {place: [] for place in shown}
    for local_rank, (rank, processes) in enumerate(pids.items()):
        used = [
            (user.memory, place)
            for place, gpu in enumerate(gpus)
            for user in gpu.users
            if user.pid in processes
        ]
        devices, device = (own[local_rank].shown(uuids), 0) if own else (shown, local_rank)
        if used:  # a stray context on GPU 0 is the smaller one
            ranks.setdefault(max(used)[1], []).append(rank)
        elif devices:
            ranks.setdefault(devices[device % len(devices)], []).append(rank)
    return [replace(gpus[place], ranks=tuple(ranks[place])) for place in sorted(ranks)]


def find_unfit(gpus: Sequence[Gpu]) -> Iterator[str]:
    """For the check, before any rank has started. Each comes with its mend."""
    for gpu in gpus:
        others = [user for user in gpu.users if not user.name.startswith(SHARED_ON_PURPOSE)]
        if damage := _breakdowns(gpu):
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
        f"{_name(gpu)} on {host}{_owners(gpu)}: {'; '.join(_signs(gpu)) or _no_sign(gpu)}"
        for host, gpu in found[:GPUS_SHOWN]
    ]
    hosts = dict.fromkeys(host for host, gpu in found if gpu.ranks and _is_broken(gpu))
    advice = f"{NODES}: {advise_excluding(some_of(hosts))}"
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
    return bool(_breakdowns(gpu)) or any(xid in xids.NODES for xid in gpu.xids)


def _signs(gpu: Gpu) -> list[str]:
    states = [*_breakdowns(gpu), *_blemishes(gpu)]
    return [*map(xids.describe, gpu.xids), *(f"it {each}" for each in states)]


def _no_sign(gpu: Gpu) -> str:
    return f"{'amdsmi' if gpu.is_amds else 'NVML'} sees no fault"


def _breakdowns(gpu: Gpu) -> list[str]:
    return _those_that_apply(
        ("is lost", gpu.lost),
        ("does not answer", gpu.silent),
        ("needs a reset", gpu.needs_reset),
        ("has failed to remap faulty memory", gpu.remap_failed),
        (f"has had {gpu.new_errors} uncorrected ECC error(s) in this attempt", gpu.new_errors),
    )


def _blemishes(gpu: Gpu) -> list[str]:
    """None of these makes it unfit: each is from before the job, harmless, or maybe our doing."""
    earlier = gpu.uncorrected_errors - gpu.new_errors
    return _those_that_apply(
        ("has had a page fault, usually the program's fault", gpu.page_fault),
        ("was reset by its driver", gpu.was_reset),
        (f"has {earlier} uncorrected ECC error(s)", earlier),
        ("will remap faulty memory at its next reset", gpu.remap_pending),
        (f"has {gpu.retired_pages} retired page(s)", gpu.retired_pages),
        (f"has {gpu.links_down} xGMI link(s) down", gpu.links_down),
        (f"is slowed down by {' and '.join(gpu.slowdowns)}", gpu.slowdowns),
    )


def _those_that_apply(*states: tuple[str, object]) -> list[str]:
    return [text for text, applies in states if applies]
