"""Agents in containers, made of namespaces here. scripts/test-frameworks has apptainer."""

import shutil

import pytest
from recovering import as_root, finish, places, submit

from harness import CASES, CTL, ROOT, fresh_torch, without_torch

pytestmark = without_torch

CONTAINER = CASES / "container"
INSIDE = f"--agent-prefix {CONTAINER}"
WAIT = "--no-python sh -c 'echo rank $RANK in $TMPDIR; command -v squeue; exec sleep 600'"


@fresh_torch
@as_root
def test_a_job_trains_inside(slurm):
    shutil.copy(ROOT / "examples/train.py", slurm.lab.folder)
    run = slurm.sbatch(f"exec safelaunch --nnodes 2 {INSIDE} train.py --epochs 2", "-N2")
    assert run.finish() == 0
    assert "epoch 1 on 2 ranks" in run.output and run.notices == []


@pytest.mark.parametrize(
    "line", [f"exec safelaunch {INSIDE}", f"srun {CONTAINER} safelaunch"], ids=["ours", "users"]
)
@as_root
def test_ctl_reaches_in(slurm, line):
    run = slurm.sbatch(f"{line} --nnodes 2 {WAIT}", "-N2")
    run.expect("rank . in /mnt", 2)
    status = slurm.login(CTL, "status", run.job)
    assert status.finish() == 0 and "node02" in status.output
    assert slurm.login(CTL, "stop", run.job).finish() == 0
    assert run.finish() == 143
    assert "safelaunch-ctl sent SIGTERM" in run.notices[-1]


@as_root
def test_the_batch_scripts_safelaunch_asks_slurm_for_the_head(slurm):
    script = slurm.lab.script("""
        import os, signal
        signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
        print("requeues:", count := os.environ.get("SLURM_RESTART_COUNT", "0"))
        while count == "0":
            signal.pause()
    """)
    options = f"--nnodes 2 {INSIDE} --warn-before 60 --requeue --max-requeues 1"
    run = slurm.sbatch(f"exec safelaunch {options} {script}", "-N2", "--requeue", "--time=60")
    run.expect("requeues: 0", 2)
    slurm.ask("scontrol", "update", f"JobId={run.job}", "TimeLimit=1")
    run.expect("the allocation ends in .* sending SIGUSR1")
    run.expect(f"requeueing job {run.job} ")
    run.expect("requeues: 1", 2)
    assert run.finish() == 0


@pytest.mark.parametrize("slurm", ["fragile, root"], indirect=True)
def test_recovery(slurm):
    run = submit(slurm, "--agent-prefix", str(CONTAINER))
    assert places(run, 2) == {0: "node01", 1: "node02"}
    slurm.set_state("node02", "drain")
    assert places(run, 4) == {0: "node01", 1: "node03"}
    assert finish(slurm, run) == 0
    assert run.output.count("if the batch host is lost, nobody can requeue") == 1


@as_root
def test_srun_gets_the_options_as_typed(slurm):
    options = """--srun-args "--export='ALL,NOTE=two words' --label" """
    run = slurm.sbatch(
        f"safelaunch {options} --no-python sh -c 'echo $NOTE $SLURM_JOB_NAME'", "-Jmine"
    )
    assert run.finish() == 0
    assert run.lines[1:] == ["0: two words mine"]


@as_root
def test_a_prefix_that_starts_no_agent_is_pointed_out(slurm):
    run = slurm.sbatch("safelaunch --agent-prefix true --no-python echo ran")
    assert run.finish() == 0
    assert len(run.notices) == 1 and "no agent has reported" in run.notices[0]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--agent-prefix 'env -i PATH=/bin'", "the agent has lost its environment"),
        ("--agent-prefix nosuch", "nosuch: No such file"),
        ('--agent-prefix "it\'s"', "--agent-prefix cannot be split into words"),
        ("--srun-args '--ntasks-per-node=8'", "each node gets one agent"),
        ("--srun-args 'apptainer exec'", "a command belongs in --agent-prefix"),
        ("--srun-args --label --master-addr node01", "srun places the nodes"),
    ],
)
@as_root
def test_what_cannot_work_is_refused(slurm, options, complaint):
    run = slurm.sbatch(f"safelaunch --nnodes 2 {options} --no-python echo ran", "-N2")
    assert run.finish() == 2
    assert complaint in run.output and "ran" not in run.lines
