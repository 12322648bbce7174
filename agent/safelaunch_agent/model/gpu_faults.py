"""Sorts what CUDA and NCCL say into the program's faults and the node's, each with its cure."""

import re

PROGRAMS, NODES = "this is the program's fault", "this is the node's fault"
FIND_THE_LINE = "CUDA_LAUNCH_BLOCKING=1 shows the line"
EXCLUDE = "exclude the node (--exclude), and tell its administrator"

# The first that matches counts: a fault of the hardware often brings one of the others with it.
CURES = {
    r"uncorrectable ECC|Invalid access of peer GPU memory over nvlink or a hardware error": (
        f"{NODES}: the GPU's memory is faulty, so {EXCLUDE}"
    ),
    r"uncorrectable NVLink error": f"{NODES}: a link between its GPUs is faulty, so {EXCLUDE}",
    r"GPU is lost|fallen off the bus|GPU requires reset": f"{NODES}: a GPU is lost, so {EXCLUDE}",
    r"system not yet initialized": f"{NODES}: its fabric manager is not running, so {EXCLUDE}",
    r"NET/IB ?: Got (completion|async (error )?event)|Call to ibv_modify_qp failed": (
        f"{NODES}, or the network's: check the links of the nodes that NCCL names (ibstat)"
    ),
    r"device-side assert|block: \[.*Assertion .* failed": (
        f"{PROGRAMS}, often an index or a label out of range; {FIND_THE_LINE}"
    ),
    r"illegal memory access|illegal instruction was|misaligned address": (
        f"{PROGRAMS}: a kernel has left its bounds; {FIND_THE_LINE}"
    ),
    r"CUDA out of memory|(CUDA error:|Cuda failure).{0,5}out of memory|STATUS_ALLOC_FAILED": (
        f"{PROGRAMS}, unless another process holds the GPU: use a smaller batch, "
        "activation checkpointing or sharding"
    ),
    r"Duplicate GPU detected|invalid device ordinal": (
        f"{PROGRAMS}: start no more ranks than there are GPUs, and call "
        "torch.cuda.set_device(LOCAL_RANK) in each"
    ),
    r"unspecified launch failure|CUDA error: unknown error|busy or unavailable": (
        f"this may be the program's fault or the node's: if it stays with the node, {EXCLUDE}"
    ),
    r"ncclSystemError|unhandled system error": (
        "this is likely the node's fault, or the network's: check its links and /dev/shm; "
        "NCCL_DEBUG=WARN shows the call that failed"
    ),
}


def cure_for(text: str) -> str:
    return next((cure for pattern, cure in CURES.items() if re.search(pattern, text)), "")


def is_nodes_fault(text: str) -> bool:
    """For certain: a broken link may as well be the switch's, or the peer's."""
    return cure_for(text).startswith(f"{NODES}:")


def telling_line(text: str) -> str:
    """The line that names the fault, which torch often puts far below its first."""
    found = next(filter(None, (re.search(pattern, text) for pattern in CURES)), None)
    if found is None:
        return ""
    return text[text.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
