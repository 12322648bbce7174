"""Hugging Face's Trainer, Lightning and accelerate, through all that a long job meets.

`FAULT_JOBS=20 scripts/test-frameworks -k undisturbed` runs 20 seeds of each.
"""

import os
import random
import re
import subprocess
import sys
import time

import pytest
from recovering import HEADING, bad_nodes, history, submit

from harness import ROOT, SAFELAUNCH

pytestmark = pytest.mark.frameworks
FIRST_SEED, JOBS = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("FAULT_JOBS", 1))
OBSERVED, STEPS = ROOT / "tests/frameworks/scripts/observed.py", 1200
FINAL = {
    "huggingface.py": "final/model.safetensors",
    "with_lightning.py": "final.pt",
    "with_accelerate.py": "final.pt",
}


@pytest.fixture(scope="module", params=FINAL)
def example(request):
    return ROOT / "examples" / request.param


@pytest.fixture(scope="module")
def undisturbed_weights(example, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    command = SAFELAUNCH, "--nproc-per-node=2", example, "out", str(STEPS)
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return weights(folder, example)


def weights(folder, example):
    path = folder / "out" / FINAL[example.name]
    show = "import sys, torch; print([each.tolist() for each in torch.load(sys.argv[1]).values()])"
    is_torchs = path.suffix == ".pt"
    return (
        subprocess.check_output([sys.executable, "-c", show, path])
        if is_torchs
        else path.read_bytes()
    )


@pytest.fixture(autouse=True)
def _one_thread(lab):
    """As in the undisturbed run. More would sum in another order."""
    lab.env["OMP_NUM_THREADS"] = "1"


def steps(run):
    return list(map(int, re.findall(r"made step (\d+)\.", run.output)))


def train_on(run, count):
    run.expect(r"made step \d+\.", len(steps(run)) + count)


def bring_limit_near(slurm, run):
    """The head sees that within 30 s, and stops the ranks 3 s later."""
    requeues = run.output.count("requeueing job")
    slurm.ask("scontrol", "update", f"JobId={run.job}", "TimeLimit=8")
    run.expect("requeueing job", requeues + 1)
    slurm.ask("scontrol", "update", f"JobId={run.job}", "TimeLimit=60")
    run.expect("--recover keeps", run.output.count("--recover keeps") + 1)


def preempt(slurm, run):
    starts = run.output.count("--recover keeps")
    slurm.ask("sbatch", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true")
    run.expect("--recover keeps", starts + 1)


def lose_a_node(slurm, run):
    slurm.control("kill", "node02")
    run.expect("swapping node03 in for node02")


def kill_in_a_save(slurm, run):
    (slurm.lab.folder / "kill").touch()
    run.expect("moved the incomplete checkpoint")


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + JOBS))
@pytest.mark.parametrize("slurm", ["fragile, preemption"], indirect=True)
def test_an_unchanged_job_ends_with_the_weights_of_an_undisturbed_one(
    slurm, example, undisturbed_weights, seed
):
    chance = random.Random(seed)
    faults = chance.sample(
        [bring_limit_near, bring_limit_near, preempt, lose_a_node, kill_in_a_save], 5
    )
    print(*(each.__name__ for each in faults))
    options = "--checkpoint-dir=out", "--warn-before=600", "--shutdown-timeout=600"
    heading = f"{HEADING} --time=60 --partition=again --exclusive"
    run = submit(slurm, *options, heading=heading, command=(OBSERVED, example, "out", STEPS))
    for fault in faults:
        train_on(run, 25)  # past a save
        time.sleep(2 * chance.random())
        fault(slurm, run)
    assert run.finish() == 0
    assert weights(slurm.lab.folder, example) == undisturbed_weights
    assert "after 7 attempts in 4 allocations" in history(slurm, run)
    assert set(bad_nodes(slurm, run)) <= {"node02"}


@pytest.mark.parametrize("example", ["huggingface.py", "with_lightning.py"], indirect=True)
def test_with_the_callback_no_step_is_made_twice(slurm, example, undisturbed_weights):
    slurm.lab.env["CALLBACK"] = "1"
    command = OBSERVED, example, "out", STEPS
    run = submit(
        slurm, "--warn-before=600", heading=f"{HEADING} --time=60", nodes=2, command=command
    )
    train_on(run, 5)
    bring_limit_near(slurm, run)
    assert not (slurm.lab.folder / "out" / FINAL[example.name]).exists()
    assert run.finish() == 0
    assert steps(run) == list(range(1, STEPS + 1))
    assert weights(slurm.lab.folder, example) == undisturbed_weights
