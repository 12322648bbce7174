"""An unchanged NCCL script on two SLURM nodes, each with two simulated GPUs."""

from pathlib import Path

import pytest

TRAIN = """
    import os, torch, torch.distributed as dist

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        model(torch.ones(4, 8).cuda()).sum().backward()
        optimizer.step()
    dist.all_reduce(ranks := torch.ones(1).cuda())
    print("ranks:", ranks.item())
"""


@pytest.mark.parametrize("slurm", ["gpus"], indirect=True)
@pytest.mark.long
def test_ddp_ends_with_nothing_on_stderr(slurm, gpus):
    lab = slurm.lab
    lab.env["PATH"] = f"{Path(lab.safelaunch).parent}:{lab.env['PATH']}"
    lab.script(TRAIN, "train.py")
    command = "safelaunch --nnodes 2 --nproc-per-node gpu train.py"
    run = slurm.sbatch(command, "--nodes=2", "--gres=gpu:2", "--error=stderr")
    assert run.finish() == 0
    assert run.lines[1:] == ["ranks: 4.0"] * 4
    assert (lab.folder / "stderr").read_text() == ""
