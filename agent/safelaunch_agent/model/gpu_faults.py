"""Sorts what CUDA, HIP, NCCL and RCCL say into the program's faults and the node's, with cures.

A script's own error may have the same words. So they count only in an error that the GPU's
libraries have raised, and prove a node broken only behind the label that those put before them.
"""

import enum
import re
from collections.abc import Sequence
from typing import NamedTuple

from safelaunch_agent.model.patterns import lazy
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.wording import advise_excluding

PROGRAMS, NODES = "this is the program's fault", "this is the node's fault"
EXCLUDE = advise_excluding()
ROCMS_WORDS = lazy(r"\bHIP\b|hipError|HSA_STATUS|by GPU node-|Device-side assertion `")
GPUS_TYPES = lazy(
    r"torch\.[\w.]*(Accelerator|OutOfMemory|Cuda|DistBackend)Error|[\w.]*(NVML|CUDARuntime)Error"
)
LABEL = (
    r"(?:(?:CUDA|HIP)(?: driver| runtime)? error|(?:Cuda|CUDA|HIP) failure|Error \[(?:CUDA|HIP)\]"
    r"|cudaGetDeviceCount\(\)|NVMLError|CUDARuntimeError|by GPU node-).*"
)


class GpuFault(enum.Enum):
    FAULTY_MEMORY = enum.auto()
    FAULTY_NVLINK = enum.auto()
    LOST = enum.auto()
    NO_FABRIC_MANAGER = enum.auto()
    NETWORK_LINK = enum.auto()
    ASSERTION = enum.auto()
    OUT_OF_BOUNDS = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    WRONG_DEVICE = enum.auto()
    WRONG_BUILD = enum.auto()
    NO_DEVICE = enum.auto()
    UNCLEAR = enum.auto()
    SYSTEM_CALL = enum.auto()


class KnownError(NamedTuple):
    pattern: str
    cure: str  # {blocking} is the setting that makes each kernel's launch wait for it
    proves_node_broken: bool = False


# The first that matches counts: a fault of the hardware often brings one of the others with it.
KNOWN = {
    GpuFault.FAULTY_MEMORY: KnownError(
        f"{LABEL}(uncorrectable ECC|ECC failure|reason :ECC)",
        f"{NODES}: the GPU's memory is faulty, so {EXCLUDE}",
        proves_node_broken=True,
    ),
    GpuFault.FAULTY_NVLINK: KnownError(
        f"{LABEL}uncorrectable NVLink error",
        f"{NODES}: a link between its GPUs is faulty, so {EXCLUDE}",
        proves_node_broken=True,
    ),
    GpuFault.LOST: KnownError(
        f"{LABEL}(GPU is lost|fallen off the bus|GPU requires reset)",
        f"{NODES}: a GPU is lost, so {EXCLUDE}",
        proves_node_broken=True,
    ),
    GpuFault.NO_FABRIC_MANAGER: KnownError(
        f"{LABEL}system not yet initialized",
        f"{NODES}: its fabric manager is not running, so {EXCLUDE}",
        proves_node_broken=True,
    ),
    GpuFault.NETWORK_LINK: KnownError(  # a broken link may as well be the switch's, or the peer's
        r"NET/IB(/GIN)? ?: (\w+: )?Got (completion|CQE with error|async (error )?event)"
        r"|Call to ibv_modify_qp failed",
        f"{NODES}, or the network's: check the links of the nodes that NCCL names (ibstat)",
    ),
    GpuFault.ASSERTION: KnownError(
        r"device-side assert|block: \[.*Assertion .* failed"
        r"|Device-side assertion `|HSA_STATUS_ERROR_EXCEPTION",
        f"{PROGRAMS}, often an index or a label out of range; {{blocking}} shows the line",
    ),
    GpuFault.OUT_OF_BOUNDS: KnownError(
        r"illegal memory access|illegal instruction was|misaligned address"
        r"|Memory access fault by GPU(?!.*hang recovery)"
        r"|HSA_STATUS_ERROR_(MEMORY_APERTURE_VIOLATION|MEMORY_FAULT|ILLEGAL_INSTRUCTION)",
        f"{PROGRAMS}: a kernel has left its bounds; {{blocking}} shows the line",
    ),
    GpuFault.OUT_OF_MEMORY: KnownError(
        r"(CUDA|HIP) out of memory|((CUDA|HIP) error:|(Cuda|HIP) failure).{0,5}out of memory"
        r"|STATUS_ALLOC_FAILED|HSA_STATUS_ERROR_OUT_OF_RESOURCES",
        f"{PROGRAMS}, unless another process holds the GPU: use a smaller batch, "
        "activation checkpointing or sharding",
    ),
    GpuFault.WRONG_DEVICE: KnownError(
        r"Duplicate GPU detected|invalid device ordinal",
        f"{PROGRAMS}: start no more ranks than there are GPUs, and call "
        "torch.cuda.set_device(LOCAL_RANK) in each",
    ),
    GpuFault.WRONG_BUILD: KnownError(
        r"no kernel image is available|invalid device function",
        f"{PROGRAMS}: install a torch, and extensions, that are built for this model of GPU",
    ),
    GpuFault.NO_DEVICE: KnownError(
        r"No (CUDA|HIP) GPUs are available|no (CUDA|ROCm)-capable device",
        "check that the job asks for GPUs, and that no *_VISIBLE_DEVICES of yours hides them",
    ),
    GpuFault.UNCLEAR: KnownError(
        r"unspecified launch failure|(CUDA|HIP) error: unknown error|(is/)?are busy or unavailable"
        r"|Invalid access of peer GPU memory|by GPU node-.*(GPU Hang|hang recovery)",
        f"this may be the program's fault or the node's: if it stays with the node, {EXCLUDE}",
    ),
    GpuFault.SYSTEM_CALL: KnownError(
        r"ncclSystemError|unhandled system error",
        "this is likely the node's fault, or the network's: check its links and /dev/shm; "
        "NCCL_DEBUG=WARN shows the call that failed",
    ),
}


def in_native_output(text: str) -> GpuFault | None:
    """For what native code has printed as it ended the process."""
    return next((fault for fault, each in KNOWN.items() if re.search(each.pattern, text)), None)


def in_exception(text: str, frames: Sequence[Frame]) -> GpuFault | None:
    """`text` begins with its type. Older torches, and extensions, raise a bare RuntimeError."""
    line = frames[-1].source if frames else ""
    is_native = text.startswith("RuntimeError:") and line and not re.search(r"\braise\b", line)
    return in_native_output(text) if is_native or GPUS_TYPES.match(text) else None


def cure_for(fault: GpuFault | None, text: str) -> str:
    blocking = "AMD_SERIALIZE_KERNEL=3" if ROCMS_WORDS.search(text) else "CUDA_LAUNCH_BLOCKING=1"
    return KNOWN[fault].cure.format(blocking=blocking) if fault else ""


def is_nodes_fault(fault: GpuFault | None) -> bool:
    return fault is not None and KNOWN[fault].proves_node_broken


def is_networks_fault(fault: GpuFault | None) -> bool:
    return fault in (GpuFault.NETWORK_LINK, GpuFault.SYSTEM_CALL)


def telling_line(text: str) -> str:
    """The line that names the fault, which torch often puts far below its first."""
    found = next(filter(None, (re.search(each.pattern, text) for each in KNOWN.values())), None)
    if found is None:
        return ""
    return text[text.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
