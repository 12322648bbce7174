"""An unchanged NCCL script on two SLURM nodes, each with two simulated GPUs."""

import shutil
from pathlib import Path

import pytest
from recovering import HEADING, bad_nodes

from harness import REMINDER, ROOT
from machines import on_own_nodes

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


@pytest.fixture
def lab_with_gpus(slurm, gpus):
    lab = slurm.lab
    lab.env["PATH"] = f"{Path(lab.safelaunch).parent}:{lab.env['PATH']}"
    return lab


@pytest.mark.parametrize("slurm", ["gpus"], indirect=True)
def test_ddp_ends_with_nothing_on_stderr(slurm, lab_with_gpus):
    lab = lab_with_gpus
    lab.script(TRAIN, "train.py")
    command = "safelaunch --nnodes 2 --nproc-per-node gpu train.py"
    run = slurm.sbatch(command, "--nodes=2", "--gres=gpu:2", "--error=stderr")
    assert run.finish() == 0
    assert run.lines[1:] == ["ranks: 4.0"] * 4
    errors = (lab.folder / "stderr").read_text().splitlines()
    assert [line for line in errors if not REMINDER.match(line)] == []


@pytest.mark.parametrize("slurm", ["gpus"], indirect=True)
def test_the_readmes_batch_script(slurm, lab_with_gpus):
    shutil.copy(ROOT / "examples/train.py", lab_with_gpus.folder)
    lab_with_gpus.env["MINIGPU_TRACE"] = "1"
    run = slurm.submit("--gpus-per-node=1", ROOT / "examples/train.sbatch", "--epochs=2")
    assert run.finish() == 0
    assert "epoch 1 on 2 ranks" in run.output and "saved checkpoint.pt" in run.lines
    assert run.output.count("context on GPU") == 2 and run.notices == []


@pytest.mark.parametrize("slurm", ["fragile, gpus"], indirect=True)
def test_it_outlives_a_lost_node(slurm, lab_with_gpus):
    lab = lab_with_gpus
    lab.env["TMPDIR"] = "/dev/shm"
    shutil.copy(ROOT / "examples/train.py", lab.folder)
    epochs = lab.script("1000000", "epochs")  # the first attempt must last until its node is lost
    train = "sh -c 'exec python train.py --epochs $(cat epochs)'"
    line = f"exec safelaunch --nnodes 2 --recover --heartbeat-timeout 10 --no-python {train}"
    run = slurm.sbatch(f"{HEADING}\n{line}", "--nodes=3", "--gpus-per-node=1")
    run.expect("epoch 0 on 2 ranks")
    epochs.write_text("2")
    slurm.control("kill", "node02")
    assert run.finish() == 0
    assert "swapping node03 in for node02" in run.output and "saved checkpoint.pt" in run.lines
    assert bad_nodes(slurm, run) == ["node02"]


@pytest.mark.parametrize("slurm", ["root"], indirect=True)
def test_traffic_that_passes_infiniband_over(slurm, lab_with_gpus):
    """The simulated NCCL uses no network, so a gloo group stands in for its sockets."""
    script = lab_with_gpus.script("""
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        sockets, data = dist.new_group(backend="gloo"), torch.zeros(2**18)
        while not data[0]:
            time.sleep(0.05)
            data[0] = os.path.exists("stop")
            dist.all_reduce(data, group=sockets)
    """)
    _, prefix = on_own_nodes(lab_with_gpus, 2)
    line = f"NCCL_IB_DISABLE=1 safelaunch --nnodes 2 --hang-timeout 600 {prefix} {script}"
    run = slurm.sbatch(line, "--nodes=2")
    run.expect(r"sends \S+ MiB/s of its ranks' traffic over Ethernet.*; unset NCCL_IB_DISABLE")
    (lab_with_gpus.folder / "stop").touch()
    assert run.finish() == 0 and len(run.notices) == 1


@pytest.mark.parametrize("slurm", ["gpus"], indirect=True)
def test_the_check_measures_with_nccl(slurm, lab_with_gpus):
    run = slurm.sbatch("safelaunch --nnodes 2 --nproc-per-node gpu --check", "-N2", "--gres=gpu:2")
    assert run.finish() == 0
    assert run.lines[1:] == run.notices and ", nccl; the median node reaches" in run.notices[0]
