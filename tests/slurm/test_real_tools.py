"""Lightning, accelerate, submitit and apptainer on SLURM. scripts/test-frameworks runs these."""

import re
import shutil
import sys

import pytest
from recovering import as_root

from harness import CTL, ROOT, line_of

pytestmark = pytest.mark.frameworks
SCRIPTS = ROOT / "tests/frameworks/scripts"
LIGHTNING = SCRIPTS / "lightning_under_slurm.py"


def assert_names_the_stall(output, script):
    (verdict,) = {line for line in output.splitlines() if line.startswith("safelaunch: root cause")}
    verdict = verdict.replace("<dynamic-code>", script.name)  # submitit's pickle has no file
    assert "rank 1 on node02" in verdict and line_of(script, "# stalls") in verdict


@pytest.mark.parametrize("option", ["", "--recover"])
def test_lightning_saves_on_usr1_requeues_and_resumes(slurm, option):
    line = f"exec safelaunch --per-task {option} --on-event 'cat >>events' {LIGHTNING}"
    run = slurm.sbatch(line, "-N2", "--ntasks-per-node=1", "--requeue", "--no-kill")
    run.expect("under way", 2)
    slurm.ask("scancel", "--signal=USR1", run.job)
    starts = run.expect(r"rank \d of 2 in SLURMEnvironment at (\d+)", 4)
    assert starts[:2] == ["0", "0"] and starts[2] == starts[3] and int(starts[2]) >= 5
    (slurm.lab.folder / "finish").touch()
    assert run.finish() == 0 and run.output.count("trained on 2") == 2
    events = re.findall(r'"event":"(\w+)"', (slurm.lab.folder / "events").read_text())
    assert events == ["requeue", "end"]


def test_a_stall_under_lightning(slurm):
    line = f"exec safelaunch --per-task --hang-timeout 20 {LIGHTNING}"
    run = slurm.sbatch(line, "-N2", "--ntasks-per-node=1")
    run.expect("under way", 2)
    (slurm.lab.folder / "stall").touch()
    assert run.finish() == 1
    assert_names_the_stall(run.output, LIGHTNING)


@pytest.mark.parametrize("mode", ["train", "stall"])
def test_accelerate(slurm, mode):
    slurm.lab.script(
        """
        {compute_environment: LOCAL_MACHINE, distributed_type: MULTI_GPU, use_cpu: false,
         gpu_ids: all, num_machines: 2, num_processes: 2, main_process_ip: node01,
         main_process_port: 12000, same_network: false, mixed_precision: "no"}
        """,
        "two.yaml",
    )
    script = SCRIPTS / "with_accelerate.py"
    tool = f"accelerate launch --config_file two.yaml {script} {mode}"
    run = slurm.sbatch(f"srun safelaunch --hang-timeout 20 --wrap {tool}", "-N2")
    if mode == "train":
        assert run.finish() == 0
        assert run.output.count("trained on 2") == 2 and run.notices == []
    else:
        assert run.finish() == 1 and run.output.count("errors.ChildFailedError") == 2
        assert_names_the_stall(run.output, script)


@pytest.mark.parametrize("mode", ["train", "stall"])
def test_submitit(slurm, mode):
    run = slurm.login(sys.executable, script := SCRIPTS / "with_submitit.py", mode)
    assert run.finish() == 0
    if mode == "train":
        assert "[('node01', 2.0), ('node02', 2.0)]" in run.lines
    else:
        assert_names_the_stall(run.output, script)


@pytest.mark.skipif(not shutil.which("apptainer"), reason="apptainer is not on PATH")
@pytest.mark.parametrize("outside", [True, False], ids=["safelaunch outside", "srun outside"])
@as_root
def test_apptainer(slurm, outside):
    """The image is an empty folder, which borrows this machine's programs."""
    image = slurm.lab.folder / "image"
    borrowed = [f"/{name}" for name in ("usr", "bin", "lib", "lib64")] + [sys.base_prefix, ROOT]
    for name in (*borrowed, "/proc", "/sys", "/dev", "/tmp", "/var/tmp", "/etc", "/root"):
        (image / str(name)[1:]).mkdir(parents=True, exist_ok=True)
    binds = ",".join(f"{each}:{each}:ro" for each in borrowed)
    path = f"PATH={sys.prefix}/bin:/usr/bin,TMPDIR=/var/tmp"
    apart = "--userns --pid --no-mount tmp,home --scratch /var/tmp"
    inside = f"apptainer -s exec {apart} --bind {binds} --env {path} {image}"
    start = f"exec safelaunch --agent-prefix '{inside}'" if outside else f"srun {inside} safelaunch"
    script = ROOT / "examples/stalled.py"
    run = slurm.sbatch(f"{start} --nnodes 2 --hang-warning 5 {script}", "-N2", "--chdir=/usr")
    run.expect("rank 1 on node02.*stalled.py:14")
    stacks = slurm.login(CTL, "stacks", run.job)
    assert stacks.finish() == 0 and "batches.get()" in stacks.output
    assert slurm.login(CTL, "stop", run.job).finish() == 0
    assert run.finish() == 143
