"""Real jobs whose fault shows only inside DDP or FSDP2."""

import json
import runpy

import pytest

from harness import CASES, needs_recorder, preloaded_torch

pytestmark = [preloaded_torch, needs_recorder]

ANSWERS = runpy.run_path(str(CASES / "library_answers.py"))


# `scripts/plant-faults --library` runs every kind in every style.
@pytest.mark.parametrize(
    ("kind", "style", "step"),
    [
        ("other_shape", "ddp", 1),
        ("unused_branch", "ddp", 1),
        ("unused_branch", "ddp", 2),
        ("skipped_backward", "ddp", 2),
        ("validates_alone", "ddp", 2),
        ("validates_alone", "fsdp2", 2),
        ("disk_full", "ddp", 1),
        ("long_tmpdir", "ddp", 1),
    ],
)
def test_the_answer(lab, kind, style, step):
    lab.env["SAFELAUNCH_PRELOAD"] = "torch,torch._dynamo"
    lab.allow_any_time(
        "daemon.rank_probes.TIME_FOR_RANK", "diagnosis.ranks.probing.TIME_FOR_STACKS"
    )
    options = ["--nproc-per-node=3", "--report=r.json"]
    options += ["--hang-timeout=8"] * (kind in ANSWERS["NEED_A_TIMEOUT"])
    job = CASES / "library_job.py", kind, 1, step, style
    assert lab.command(*ANSWERS["WITH_SMALL_DISK"], lab.safelaunch, *options, *job).finish()
    cause = json.loads((lab.folder / "r.json").read_text())["root_cause"]
    assert ANSWERS["is_right"](cause, kind, style, 1), cause


def test_a_rank_that_gives_new_group_its_own_list(lab):
    script = lab.torch_script("dist.new_group([2] if rank else [0, 1]); dist.barrier()")
    run = lab.launch("--nproc-per-node=3", "--hang-timeout=6", script)
    assert run.finish() == 1
    run.expect("root cause: .* they gave new_group.. different lists")
    run.expect("rank 0 gave ranks 0-1\n  rank 2 gave rank 2")


def test_a_distributed_checkpoint_that_one_rank_has_no_room_for(lab):
    script = lab.torch_script("""
        import torch.distributed.checkpoint as dcp
        part = torch.ones(1_000_000 if rank == 2 else 1)
        dcp.save({f"part{rank}": part}, storage_writer=dcp.FileSystemWriter("small/ckpt"))
    """)
    lab.allow_any_time("head.aftermath.TIME_TO_ANSWER")
    run = lab.command(*ANSWERS["WITH_SMALL_DISK"], lab.safelaunch, "--nproc-per-node=3", script)
    assert run.finish() == 1
    run.expect(r"root cause: ranks? [\d,-]*2 on .*CheckpointException")
    run.expect(r"small on \S+ is full \(1 MiB\), so \S+/small/ckpt is incomplete")
