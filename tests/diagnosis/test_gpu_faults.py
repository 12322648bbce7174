"""Whose fault a GPU's error is. ROCm's lines are made from the formats in its source."""

import pytest

from safelaunch_agent.diagnosis.failures import gpu_health
from safelaunch_agent.diagnosis.failures.native_errors import find_fatal_error
from safelaunch_agent.model.gpu_faults import GpuFault, cure_for, in_exception, is_nodes_fault
from safelaunch_agent.model.gpus import Gpu
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.visible_gpus import CUDA, Visibility

FAULT = "Memory access fault by GPU node-4 (Agent handle: 0x55d0) on address 0x7f10. Reason: {}."
EXCEPTION = "HW Exception by GPU node-4 (Agent handle: 0x55d0) reason :{}"
QUEUE = ":0:rocdevice.cpp :2999: 81 us: Callback: Queue 0x7f20 aborting with error : HSA_STATUS_{}"
EITHER = "the program's fault or the node's"
ABORTS = [
    (FAULT.format("Unknown"), "left its bounds; AMD_SERIALIZE_KERNEL=3", False),
    (FAULT.format("Write access to a read-only page"), "left its bounds", False),
    (FAULT.format("DRAM ECC failure"), "memory is faulty", True),
    (FAULT.format("Generic hang recovery"), EITHER, False),
    (EXCEPTION.format("ECC"), "memory is faulty", True),
    (EXCEPTION.format("GPU Hang"), EITHER, False),
    (QUEUE.format("ERROR_EXCEPTION: code: 0x1016"), "out of range; AMD_SERIALIZE_KERNEL=3", False),
    (QUEUE.format("ERROR_MEMORY_APERTURE_VIOLATION: code: 0x29"), "left its bounds", False),
    (QUEUE.format("ERROR_OUT_OF_RESOURCES: Code: 0x1008"), "a smaller batch", False),
]


@pytest.mark.parametrize(("line", "cure", "is_proof"), ABORTS)
def test_an_abort_of_rocms_is_quoted_and_explained(line, cure, is_proof):
    error = find_fatal_error(f"step 7\n{line}\nGPU core dump failed\n", -6)
    assert error.text == f"was killed by SIGABRT: {line}"
    assert cure in cure_for(error.gpu_fault, error.text)
    assert is_nodes_fault(error.gpu_fault) == is_proof


def raised(text, line="loss.item()"):
    return in_exception(text, [Frame("train.py", 1, "step", line)])


ECC = "CUDA error: uncorrectable ECC error encountered"
NO_FABRIC = "Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"


@pytest.mark.parametrize(
    ("text", "line", "fault"),
    [
        (f"RuntimeError: {ECC}", "loss.item()", GpuFault.FAULTY_MEMORY),
        (f"torch.AcceleratorError: {ECC}", "raise exception", GpuFault.FAULTY_MEMORY),
        (f"RuntimeError: {NO_FABRIC}", "torch._C._cuda_init()", GpuFault.NO_FABRIC_MANAGER),
        ("pynvml.NVMLError_GpuIsLost: GPU is lost", "raise NVMLError(ret)", GpuFault.LOST),
        ("RuntimeError: logging system not yet initialized", "raise RuntimeError(why)", None),
        ("RuntimeError: logging system not yet initialized", "native_logger.write()", None),
        (f"RuntimeError: bad sample '{ECC}'", "if bad: raise RuntimeError(", None),
        (f"ValueError: could not convert string to float: '{ECC}'", "float(label)", None),
        (f"RuntimeError: {ECC}", "", None),
        ("OSError: the servers are busy or unavailable", "fetch()", None),
    ],
)
def test_words_count_only_in_an_error_from_the_gpus_libraries(text, line, fault):
    assert raised(text, line) is fault


def test_another_librarys_abort_with_a_gpus_words():
    error = find_fatal_error("terminate called\n  what():  logging system not yet initialized", -6)
    assert "logging system" in error.text and error.gpu_fault is None


@pytest.mark.parametrize(
    "cudas",
    [
        "CUDA error: an illegal memory access was encountered",
        "CUDA error: device-side assert triggered",
        "CUDA error: uncorrectable ECC error encountered",
        "CUDA error: out of memory",
        "CUDA error: invalid device ordinal",
        "CUDA error: invalid device function",
        "CUDA error: unspecified launch failure",
        "CUDA error: unknown error",
        "CUDA out of memory. Tried to allocate 2 GiB",
        "No CUDA GPUs are available",
        "ncclUnhandledCudaError: Last error: Cuda failure 'out of memory'",
    ],
)
def test_hips_errors_are_explained_as_cudas_are(cudas):
    hips = cudas.replace("CUDA", "HIP").replace("Cuda failure", "HIP failure")
    fault = raised(f"RuntimeError: {cudas}")
    assert fault and raised(f"RuntimeError: {hips}") is fault
    expected = cure_for(fault, cudas).replace("CUDA_LAUNCH_BLOCKING=1", "AMD_SERIALIZE_KERNEL=3")
    assert cure_for(fault, hips) == expected and is_nodes_fault(fault) == ("ECC" in cudas)


def test_a_bad_access_to_a_peers_memory_proves_nothing():
    text = "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"
    fault = raised(f"RuntimeError: {text}")
    assert EITHER in cure_for(fault, text) and not is_nodes_fault(fault)


@pytest.mark.parametrize(
    ("xids", "is_proof"),
    [((46, 48, 62, 79, 140, 150, 158), True), ((13, 63, 94, 109, 144, 149, 154, 160, 999), False)],
)
def test_only_an_xid_that_asks_for_a_reset_proves_a_breakdown(xids, is_proof):
    for xid in xids:
        assert bool(gpu_health.describe_breakdown([Gpu(0, xids=(xid,), ranks=(0,))])) == is_proof


def test_ranks_with_gpus_of_their_own_are_on_the_first_of_those():
    own = [Visibility({CUDA: "2,3"}), Visibility({CUDA: "0,1"})]
    gpus = gpu_health.assign(list(map(Gpu, range(4))), Visibility({}), own, {6: [], 7: []})
    assert [gpu.ranks for gpu in gpus] == [(7,), (), (6,), ()]
