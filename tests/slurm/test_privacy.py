"""Under `srun safelaunch`, munge carries a secret that nobody had to set up."""

import sys

import pytest
from recovering import as_root

from harness import CASES, without_torch

pytestmark = without_torch

MEETING = (
    "--nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint node01:12000 --rdzv-conf last_call_timeout=0"
)
WAIT = "--no-python sh -c 'echo rank $RANK of $WORLD_SIZE; exec sleep 600'"
OPEN = "the agents' channel is open to whoever can reach it (munge is not on PATH)"


@pytest.fixture
def as_stranger(slurm):
    """Only munge's commands change their user."""
    for name in ("munge", "unmunge"):
        line = f'#!/bin/sh\nexec setpriv --reuid=65534 /usr/bin/{name} "$@"\n'
        slurm.lab.script(line, f"stranger/{name}").chmod(0o755)
    return "env", f"PATH={slurm.lab.folder}/stranger:{slurm.lab.env['PATH']}"


@pytest.mark.parametrize("slurm", ["three nodes"], indirect=True)
def test_only_the_same_user_can_join(slurm, as_stranger):
    run = slurm.sbatch(f"srun -N2 safelaunch {MEETING} {WAIT}", "-N3")
    run.expect("rank . of 2", 2)
    stranger = slurm.on("node03", *as_stranger, "sh", "-c", f"safelaunch {MEETING} {WAIT}")
    assert stranger.finish() == 1
    assert "sealed with munge (unmunge: Error: Unauthorized credential" in stranger.output
    late = slurm.on("node03", *slurm.as_user, "sh", "-c", f"exec safelaunch {MEETING} {WAIT}")
    late.expect("rank 2 of 3")
    slurm.ask("scancel", run.job)
    run.finish(), late.finish()


@as_root
def test_a_secret_that_another_user_has_sealed_for_us_is_refused(slurm, as_stranger):
    forge = "printf 'safelaunch secret x' | munge -S $MINISLURM_DIR/munge.sock --restrict-uid=0"
    forged = slurm.login(*as_stranger, "sh", "-c", forge)
    assert forged.finish() == 0
    code = "import sys; from safelaunch_agent.slurm import munge; munge.unseal(sys.argv[1])"
    run = slurm.login(sys.executable, "-c", code, forged.output)
    assert run.finish() == 1 and "a credential of uid 65534" in run.output


@as_root
def test_a_node_that_has_munge_does_not_join_a_head_without_a_secret(slurm):
    """It cannot tell a head in a container from a stranger who has taken the port."""
    line = "safelaunch --nnodes 2 --rdzv-conf join_timeout=600 --no-python echo ran"
    task = slurm.lab.script(f"[ $SLURM_PROCID = 1 ] || in={CASES / 'container'}; exec $in {line}")
    run = slurm.sbatch(f"srun sh {task}", "-N2")
    run.expect("error: .* has no secret, though munge could carry one.* SAFELAUNCH_SECRET")
    run.expect("node02 was turned away: it has munge")
    slurm.ask("scancel", run.job)
    run.finish()
    assert "ran" not in run.lines
    (secret := slurm.lab.folder / "secret").write_text("hush")
    run = slurm.sbatch(f"SAFELAUNCH_SECRET_FILE={secret} srun sh {task}", "-N2")
    assert run.finish() == 0 and run.lines.count("ran") == 2


@pytest.mark.parametrize("slurm", ["three nodes"], indirect=True)
@pytest.mark.parametrize("head", ["in a smaller allocation", "outside SLURM"])
def test_a_job_that_spans_allocations_needs_no_set_up(slurm, head):
    """The second allocation could hold the whole job, so its node insists on munge's secret."""
    line = "safelaunch --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node01 --no-python echo ran"
    if head == "outside SLURM":
        first = slurm.on("node01", *slurm.as_user, *line.split())
    else:
        first = slurm.sbatch(line, "--nodelist=node01")
    second = slurm.sbatch(line, "--nodelist=node02,node03")
    assert (first.finish(), second.finish()) == (0, 0)
    assert "ran" in first.lines and "ran" in second.lines


@as_root
def test_a_job_that_spans_allocations_takes_a_node_without_munge(slurm):
    line = "safelaunch --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node01 --no-python echo ran"
    first = slurm.sbatch(line, "--nodelist=node01")
    second = slurm.sbatch(f"{CASES / 'container'} {line}", "--nodelist=node02")
    assert (first.finish(), second.finish()) == (0, 0)


@as_root
def test_without_munge_the_job_runs_and_the_dry_run_says_that_it_is_open(slurm):
    inside, show = f"srun {CASES / 'container'} safelaunch --nnodes 2", "--dry-run --no-python true"
    lines = (
        f"srun safelaunch --nnodes 2 {show}",
        f"{inside} {show}",
        f"{inside} --no-python echo ran",
    )
    run = slurm.sbatch(" && ".join(lines), "-N2")
    assert run.finish() == 0
    assert run.output.count("the head makes one, and munge carries it") == 2
    assert run.output.count(OPEN) == 2
    assert run.lines.count("ran") == 2 and run.notices == []


@pytest.mark.torch("fresh")
@as_root
def test_the_check_says_that_it_is_open(slurm):
    run = slurm.sbatch(f"srun {CASES / 'container'} safelaunch --nnodes 2 --check", "-N2")
    assert run.finish() == 0
    assert run.output.count(OPEN) == 1
