"""However an NCCL job ends, it ends quietly, and nobody waits for a destroy that cannot return."""

import signal

import pytest

from gpu_lab import GPU_TORCH, needs_records, only_new_class, trainers
from harness import assert_quiet, fresh_torch, preloaded_torch

pytestmark = preloaded_torch

NO_WAY_OUT = "--barrier-timeout=600", "--exit-timeout=600", "--shutdown-timeout=600"
DESTROY = "dist.destroy_process_group()"

# Subgroups, a live graph with a collective in it, and a collective that nobody has waited for.
BUSY = """
import signal, sys
start()
pair = dist.new_group([0, 1])
step(pair)
graph = capture(dist.all_reduce)
torch.cuda.synchronize()
dist.all_reduce(ones(), group=pair, async_op=True)
"""

own_destroy = pytest.mark.parametrize("destroy", ["pass", DESTROY], ids=["ours", "own destroy"])


def assert_no_noise(job):
    for noise in ("NOT been destroyed", "not called", "Broken pipe", "terminate", "destroy took"):
        assert noise not in job.output


@pytest.mark.parametrize("kind", [pytest.param("ddp", marks=fresh_torch), *trainers])
def test_training_ends_in_silence(gpus, kind):
    job = gpus.launch(f"start(eager=False); train = make_trainer({kind!r}); train(); train()")
    assert job.finish() == [0]
    assert_quiet(job)
    assert_no_noise(job)


@own_destroy
@fresh_torch
def test_success(gpus, destroy):
    job = gpus.launch(f"{BUSY}save_checkpoint(1)\n{destroy}\nprint('done')", *NO_WAY_OUT)
    assert (job.finish(), job.output) == ([0], "done\n" * 2)


@own_destroy
@fresh_torch
def test_an_exception_with_a_collective_that_can_never_complete(gpus, destroy):
    body = f"""{BUSY}
try:
    load_batch(1)
    dist.all_reduce(ones())
    raise ValueError("bad batch")
finally:
    {destroy}
"""
    job = gpus.launch(body, *NO_WAY_OUT)
    assert job.finish() == [1]
    assert job.notices == [job.notices[-1]]
    assert job.verdict == "safelaunch: root cause: rank 0 on HOST: ValueError: bad batch"
    assert_no_noise(job)


@pytest.mark.parametrize("destroy", ["pass", DESTROY, None], ids=["ours", "own", "no handler"])
def test_term_while_a_collective_is_pending(gpus, destroy):
    handler = "signal.signal(signal.SIGTERM, lambda *_: sys.exit())" if destroy else ""
    body = f"""{BUSY}{handler}
try:
    if rank == 0:
        dist.all_reduce(ones(), group=pair, async_op=True)
    print("ready")
    load_batch(rank)
finally:
    {destroy}
    print("left")
"""
    job = gpus.launch(body, *NO_WAY_OUT)
    job[0].expect("ready", 2)
    job[0].signal(signal.SIGTERM)
    assert job.finish() == [143]
    assert len(job.notices) == 1 and job.output.count("left") == (2 if destroy else 0)
    assert_no_noise(job)


@own_destroy
@pytest.mark.parametrize("before", ["", "graph = capture()"], ids=["plain", "after a capture"])
@needs_records
def test_a_rank_that_ends_early_is_named_with_no_timeout(gpus, before, destroy):
    job = gpus.launch(
        f"start()\n{before}\n[step() for _ in range(3 - rank)]\n{destroy}", *NO_WAY_OUT
    )
    assert job.finish() == [1]
    assert "rank 1 on HOST: finished while rank 0 waited for it in all_reduce" in job.verdict
    assert "the same number of steps" in job.diagnosis
    assert_no_noise(job)


@needs_records
def test_a_destroy_lets_the_script_go_on_and_a_later_collective_still_names_the_rank(gpus):
    body = f"""
        start()
        step()
        if rank == 0:
            {DESTROY}
            open("gate", "w").close()
        else:
            open("gate").read()
            dist.broadcast(tensor := ones(), 0)
            tensor.cpu()
    """
    gpus.lab.gate()
    job = gpus.launch(body, *NO_WAY_OUT)
    assert job.finish() == [1]
    assert "root cause: rank 0 on HOST: ended early" in job.verdict


@pytest.mark.skipif(GPU_TORCH < (2, 5), reason="its irecv blocks, and fails under torchrun too")
def test_a_receive_that_nobody_answers_does_not_hold_the_exit(gpus):
    job = gpus.launch("start(); exchange(); rank and dist.irecv(ones(), 0)", *NO_WAY_OUT)
    assert (job.finish(), job.notices) == ([0], [])
    assert_no_noise(job)


@only_new_class
@own_destroy
def test_nccl_lazy_with_its_pairs_of_ranks(gpus, destroy):
    body = f"start('nccl-lazy'); (dist.send, dist.recv)[rank](ones(), 1 - rank); step(); {destroy}"
    job = gpus.launch(body, *NO_WAY_OUT)
    assert (job.finish(), job[0].lines) == ([0], [])


def test_groups_that_outlive_python_since_our_part_has_given_up(gpus):
    body = """
        import sys
        start()

        def refuse(event, arguments):
            if event == "sys._current_frames":
                raise PermissionError(event)

        if rank == 1:
            sys.addaudithook(refuse)
            open("gate").read()
        step()
    """
    gate, job = gpus.lab.gate(), gpus.launch(body, "--hang-timeout=600")
    job[0].expect("rank 1: it is watched only from outside")
    gate.write_text("")
    assert job.finish() == [0] and len(job.notices) == 1


def test_a_second_init_after_a_destroy_during_an_exception(gpus):
    job = gpus.launch(f"""
        start()
        try:
            raise ValueError
        except ValueError:
            {DESTROY}
        start()
        print("total", step())
    """)
    assert (job.finish(), job.output) == ([0], "total 2.0\n" * 2)


@fresh_torch
@needs_records
def test_a_rank_that_exits_without_a_word_is_named_with_no_timeout(gpus):
    job = gpus.launch("start(); rank and os._exit(0); step()", *NO_WAY_OUT)
    assert job.finish() != [0]
    assert job.verdict.startswith("safelaunch: root cause: rank 1 on HOST: ")


@needs_records
def test_a_subgroups_destroy_that_can_never_return(gpus):
    body = f"""
        start()
        step(pair := dist.new_group())
        if rank == 1:
            dist.all_reduce(ones(), group=pair)
        dist.destroy_process_group(pair)
        {DESTROY}
    """
    job = gpus.launch(body, *NO_WAY_OUT)
    assert job.finish() == [1]
    assert "rank 0 on HOST: finished while rank 1 waited for it in all_reduce" in job.verdict
