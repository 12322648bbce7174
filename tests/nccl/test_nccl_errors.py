"""A failure of CUDA or NCCL is quoted, and sorted into the program's fault or the node's."""

import pytest

from gpu_lab import only_new_class, only_simulated
from harness import fresh_torch, preloaded_torch

pytestmark = preloaded_torch

NO_DUMP = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}


def simulated(*values):
    return pytest.param(*values, marks=only_simulated)


FAULTS = {
    "assert": pytest.param(
        "fail_assert()",
        "CUDA error: device-side assert triggered",
        "the program's fault",
        marks=fresh_torch,
    ),
    "address": simulated("minigpu.minigpu_fail(700)", "illegal memory access", "program's fault"),
    "ecc": simulated("minigpu.minigpu_fail(214)", "uncorrectable ECC error", "the node's fault"),
    "nvlink": simulated("minigpu.minigpu_fail(220)", "uncorrectable NVLink", "the node's fault"),
    "system": simulated("minigpu.minigpu_fail_nccl(2)", "unhandled system error", "node's fault"),
    "remote": simulated("minigpu.minigpu_fail_nccl(6)", "remote process exited", "the network"),
}


@pytest.mark.parametrize(("fault", "words", "cure"), FAULTS.values(), ids=FAULTS)
def test_an_error_that_the_watchdog_meets(gpus, fault, words, cure):
    body = f"""
        start()
        load_batch(0)
        dist.all_reduce(ones(), async_op=True)
        {fault}
        load_batch(1)
    """
    job = gpus.launch(body, env=NO_DUMP)
    assert job.finish() == [134]
    assert "root cause: rank 1 on HOST: was killed by SIGABRT: " in job.verdict
    assert words in job.verdict and cure in job.diagnosis.rpartition("try: ")[2]


@only_simulated
@only_new_class
@pytest.mark.long
def test_nccls_own_timeout_is_no_fault_of_the_rank_that_waited(gpus):
    body = """
        start()
        load_batch(1)
        minigpu.minigpu_fail_nccl(8)
        step()
    """
    job = gpus.launch(body, env=NO_DUMP)
    assert job.finish() == [134]
    assert "root cause: rank 1 on HOST: " in job.verdict and job.verdict.endswith("in load_batch")


def test_out_of_memory(gpus):
    job = gpus.launch("start(); torch.empty(2**38 * rank, device=device); step()")
    assert job.finish() == [1]
    assert "rank 1 on HOST: torch.OutOfMemoryError: CUDA out of memory" in job.verdict
    assert "use a smaller batch" in job.diagnosis


@only_simulated
@pytest.mark.parametrize(
    ("fault", "is_the_nodes"),
    [
        ("minigpu.minigpu_fail(214); torch.cuda.synchronize()", True),
        ("raise RuntimeError('logging system not yet initialized')", False),
    ],
    ids=["the GPU's", "the script's"],
)
def test_an_exception_blames_the_node_by_its_origin_and_not_its_words(gpus, fault, is_the_nodes):
    job = gpus.launch(f"start()\nif rank == 1:\n    {fault}\nload_batch(0)", env=NO_DUMP)
    assert job.finish() != [0] and "root cause: rank 1 on HOST" in job.verdict
    assert ("the node's fault" in job.diagnosis) == is_the_nodes
