"""How many ranks a node runs, and which GPU and CPUs each one gets."""

import os

from safelaunch.cli import numa
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.messages import MOST_RANKS_PER_NODE
from safelaunch_agent.probes import torch_queries


def count_ranks(text: str) -> int:
    try:
        count: int | None = int(text)
    except ValueError:
        count = 0 if text == "cpu" else torch_queries.count_devices(text)
        if count == 0 and text in ("cpu", "auto"):
            count = len(os.sched_getaffinity(0))
        elif count == 0:
            mend = "check the driver and the job's allocation, or give a number"
            raise LaunchError(f"--nproc-per-node is {text}, but torch sees none; {mend}") from None
    if count is None or not 1 <= count <= MOST_RANKS_PER_NODE:
        mend = f"give 1 to {MOST_RANKS_PER_NODE}, or gpu, cpu, xpu or auto"
        raise LaunchError(f"--nproc-per-node cannot be {text!r}; {mend}")
    return count


def one_gpu_each(ranks: int) -> tuple[str, ...]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return tuple(map(str, range(ranks)))
    gpus = tuple(filter(None, map(str.strip, visible.split(","))))
    if len(gpus) < ranks:
        raise LaunchError(
            f"--virtual-local-rank needs {ranks} GPUs, but CUDA_VISIBLE_DEVICES is {visible!r}; "
            "lower --nproc-per-node"
        )
    return gpus[:ranks]


def cpus_near_gpus(mode: str, ranks: int) -> tuple[frozenset[int], ...]:
    if mode not in numa.MODES:
        raise LaunchError(f"--numa-binding cannot be {mode!r}; choose {', '.join(numa.MODES)}")
    gpus = torch_queries.gpu_pci_addresses()
    if len(gpus) < ranks:
        raise LaunchError(
            f"--numa-binding needs a GPU for each of {ranks} ranks, but torch sees {len(gpus)}; "
            "drop it, or lower --nproc-per-node"
        )
    topology = numa.Topology(gpus, os.sched_getaffinity(0))
    return tuple(topology.cpus_for(mode, local_rank) for local_rank in range(ranks))
