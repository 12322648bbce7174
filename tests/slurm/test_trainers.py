"""Real trainers, through all that a long job meets.

`FAULT_JOBS=20 scripts/test-frameworks -k undisturbed` runs 20 seeds of each.
"""

import math
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from recovering import HEADING, bad_nodes, history, submit

from harness import ROOT, SAFELAUNCH

pytestmark = pytest.mark.frameworks
FIRST_SEED, JOBS = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("FAULT_JOBS", 1))
EXAMPLES, SCRIPTS = ROOT / "examples", ROOT / "tests/frameworks/scripts"
OBSERVED, STEPS = SCRIPTS / "observed.py", 1200
# Lightning's handler of SIGTERM may deadlock, so a test must be able to wait the timeout out.
OPTIONS = "--checkpoint-dir=out", "--warn-before=600", "--shutdown-timeout=90"


class Trainer(NamedTuple):
    script: Path
    final: str  # the pattern of its last weights' files
    loads_torn: bool = True  # or else it goes back to the last whole checkpoint by itself
    safelaunch: str = SAFELAUNCH

    def command(self, steps=STEPS):
        return OBSERVED, self.script, "out", str(steps)

    def weights(self, folder):
        paths = sorted(folder.glob(self.final))
        show = "import sys, torch; print([e.tolist() for e in torch.load(sys.argv[1]).values()])"
        if paths[0].suffix == ".pt":
            return subprocess.check_output([sys.executable, "-c", show, *paths])
        return [each.read_bytes() for each in paths]


TRAINERS = {
    "huggingface": Trainer(EXAMPLES / "huggingface.py", "final/model.safetensors"),
    "lightning": Trainer(EXAMPLES / "with_lightning.py", "final.pt"),
    "accelerate": Trainer(EXAMPLES / "with_accelerate.py", "final.pt"),
    "deepspeed": Trainer(EXAMPLES / "with_deepspeed.py", "final.pt", loads_torn=False),
    "torchtitan": Trainer(
        SCRIPTS / "torchtitan_on_cpus.py",
        f"checkpoint/step-{STEPS}/*.distcp",
        loads_torn=False,
        safelaunch=str(ROOT / "build/torchtitan/bin/safelaunch"),
    ),
}


@pytest.fixture(scope="module", params=TRAINERS)
def trainer(request):
    return TRAINERS[request.param]


@pytest.fixture(scope="module")
def undisturbed_weights(trainer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    command = trainer.safelaunch, "--nproc-per-node=2", *trainer.command()
    subprocess.run(command, cwd=folder, check=True)
    return trainer.weights(folder / "out")


@pytest.fixture(autouse=True)
def _one_thread(lab):
    """As in the undisturbed run. More would sum in another order."""
    lab.env["OMP_NUM_THREADS"] = "1"


def steps(run):
    return list(map(int, re.findall(r"made step (\d+)\.", run.output)))


def train_on(run, count):
    run.expect(r"made step \d+\.", len(steps(run)) + count)


def bring_limit_near(slurm, run):
    """To 75 to 135 s from now. The head sees that within 30 s, and stops the ranks 105 s before."""
    warnings, requeues = map(run.output.count, ("the allocation ends in", "requeueing job"))
    minutes, seconds = slurm.ask("squeue", "-hj", run.job, "-o%M").split(":")
    limit = int(minutes) + math.ceil((int(seconds) + 75) / 60)
    slurm.ask("scontrol", "update", f"JobId={run.job}", f"TimeLimit={limit}")
    run.expect("the allocation ends in", warnings + 1)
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
    run.expect("a save was cut off")
    train_on(run, 1)


def assert_attempts(slurm, run, trainer, count, allocations):
    """And one more for each torn checkpoint: a signal may meet the start of a save by chance."""
    torn = run.output.count("moved the incomplete checkpoint")
    assert bool(torn) == trainer.loads_torn
    assert f"after {count + torn} attempts in {allocations} allocations" in history(slurm, run)


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + JOBS))
@pytest.mark.parametrize("slurm", ["fragile, preemption"], indirect=True)
def test_an_unchanged_job_ends_with_the_weights_of_an_undisturbed_one(
    slurm, trainer, undisturbed_weights, seed
):
    chance = random.Random(seed)
    faults = chance.sample(
        [bring_limit_near, bring_limit_near, preempt, lose_a_node, kill_in_a_save], 5
    )
    print(*(each.__name__ for each in faults))
    slurm.lab.safelaunch = trainer.safelaunch
    heading = f"{HEADING} --time=60 --partition=again --exclusive"
    run = submit(slurm, *OPTIONS, heading=heading, command=trainer.command())
    for fault in faults:
        train_on(run, 25)  # past a save
        time.sleep(2 * chance.random())
        fault(slurm, run)
    assert run.finish() == 0
    assert trainer.weights(slurm.lab.folder / "out") == undisturbed_weights
    assert_attempts(slurm, run, trainer, 6, allocations=4)
    assert set(bad_nodes(slurm, run)) <= {"node02"}


def test_a_short_trainer_job_outlasts_a_kill_in_a_save_and_a_time_limit(slurm):
    """The one that CI runs."""
    trainer, lab = TRAINERS["huggingface"], slurm.lab
    (alone := lab.folder / "alone").mkdir()
    undisturbed = lab.launch("--nproc-per-node=2", *trainer.command(600), cwd=alone)
    heading = f"{HEADING} --time=60"
    run = submit(slurm, *OPTIONS, heading=heading, nodes=2, command=trainer.command(600))
    for fault in (kill_in_a_save, bring_limit_near):
        train_on(run, 25)
        fault(slurm, run)
    assert run.finish() == undisturbed.finish() == 0
    assert trainer.weights(lab.folder / "out") == trainer.weights(alone / "out")
    assert_attempts(slurm, run, trainer, 3, allocations=2)


@pytest.mark.parametrize("trainer", ["huggingface", "lightning"], indirect=True)
def test_with_the_callback_no_step_is_made_twice(slurm, trainer, undisturbed_weights):
    slurm.lab.env["CALLBACK"] = "1"
    heading, folder = f"{HEADING} --time=60", slurm.lab.folder / "out"
    run = submit(slurm, "--warn-before=600", heading=heading, nodes=2, command=trainer.command())
    train_on(run, 5)
    bring_limit_near(slurm, run)
    assert not (folder / trainer.final).exists()
    assert run.finish() == 0
    assert steps(run) == list(range(1, STEPS + 1))
    assert trainer.weights(folder) == undisturbed_weights
