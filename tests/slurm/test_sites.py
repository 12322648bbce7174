"""What sites configure: binding, memory limits, privacy, and limits on requests."""

import json
import math
import os
import re
import time

import pytest
from recovering import HEADING, bad_nodes, finish, history, places, submit

from harness import CASES, without_torch

pytestmark = without_torch


@pytest.mark.each_release
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one CPU cannot show a binding")
@pytest.mark.parametrize("option", ["", "--hint=nomultithread", "--threads-per-core=1"])
def test_an_agent_has_all_of_the_jobs_cpus(slurm, option):
    count = "--no-python nproc"
    lines = "srun -N2 -n2 --ntasks-per-node=1 nproc", f"safelaunch --nnodes 2 {count}"
    run = slurm.sbatch(" && ".join(lines), "-N2", "--ntasks-per-node=2", *option.split())
    assert run.finish() == 0
    assert run.lines[1:] == ["1", "1", "2", "2"]


def test_a_binding_of_the_users_is_kept(slurm):
    line = "safelaunch --srun-args --cpu-bind=threads --no-python nproc"
    run = slurm.sbatch(line, "--ntasks-per-node=2")
    assert (run.finish(), run.lines[1:]) == (0, ["1"])


@pytest.mark.parametrize("slurm", ["plain"], indirect=True)
def test_a_cluster_that_binds_nothing_is_not_told_to_unbind(slurm):
    run = slurm.sbatch("safelaunch --nnodes 2 --no-python true", "-N2")
    assert (run.finish(), run.lines[1:]) == (0, [])


@pytest.mark.each_release
@pytest.mark.skipif(not os.path.exists("/sys/fs/cgroup/memory/tasks"), reason="it needs cgroup v1")
def test_a_rank_that_runs_out_of_memory_takes_no_agent_along(slurm):
    script = slurm.lab.script("""
        import os, signal
        os.environ["RANK"] == "1" and b"x" * 2**30
        signal.pause()
    """)
    run = slurm.sbatch(f"exec safelaunch --nnodes 2 {script}", "-N2", "--mem=500")
    run.finish()
    assert "root cause: rank 1 on node02: ran out of memory" in run.notices[-1]


@pytest.mark.parametrize("slurm", ["confined gpus"], indirect=True)
@pytest.mark.parametrize(
    ("options", "before"),
    [
        ("--gpus-per-task=1 --ntasks-per-node=2", ""),
        ("--gpus=4", "SLURM_GRES=gpu:2"),
        ("--gres=gpu:2 --cpus-per-gpu=1", ""),
        ("--gpus-per-node=2 --mem=900", "SLURM_MEM_PER_CPU=100"),  # from the job that submitted it
    ],
)
@pytest.mark.each_release
def test_an_agent_has_all_of_the_jobs_gpus(slurm, options, before):
    line = "safelaunch --nnodes 2 --nproc-per-node 2 --no-python printenv CUDA_VISIBLE_DEVICES"
    run = slurm.sbatch(f"{before} {line}", "-N2", *options.split())
    assert (run.finish(), run.lines[1:]) == (0, ["0,1"] * 4)


def requests(slurm):
    """Since the last reset: how many the user has made, and the kinds of everybody's."""
    counts = re.findall(r"REQUEST_(\w+) .*?count:(\d+)", slurm.ask("sdiag"))
    total = re.search(r"trainer .*?count:(\d+)", slurm.ask("sdiag"))
    return int(total[1]) if total else 0, {kind for kind, count in counts if int(count)}


@pytest.mark.parametrize("slurm", ["fragile", "fragile, private"], indirect=True)
def test_a_running_job_makes_four_requests_a_minute(slurm):
    slurm.lab.env["TMPDIR"] = "/dev/shm"
    job = CASES / "recovering_job.py"
    line = f"exec safelaunch --recover --nnodes 3 --warn-before 60 {job} ''"
    script = slurm.lab.script(f"#!/bin/bash\n{HEADING}\n{line}\n", "job.sbatch")
    slurm.lab.script("", "log")
    submitted = slurm.login("sbatch", "--parsable", "-N4", "--time=60", "--output=log", script)
    assert submitted.finish() == 0
    follower = slurm.lab.command("tail", "-n+1", "-F", "log")
    places(follower, 3)
    follower.process.kill()
    began = time.monotonic()
    slurm.ask("sdiag", "--reset")
    time.sleep(55)  # the span that is measured
    count, kinds = requests(slurm)
    assert 0 < count <= 4 * math.ceil((time.monotonic() - began) / 60)
    assert kinds <= {"JOB_INFO_SINGLE", "NODE_INFO", "PARTITION_INFO", "STATS_INFO"}
    slurm.control("down")


@pytest.mark.each_release
@pytest.mark.parametrize("slurm", ["fragile, private"], indirect=True)
@pytest.mark.parametrize("fault", ["cut", "down"])
def test_with_hidden_nodes_a_lost_batch_host_is_still_replaced(slurm, fault):
    run = submit(slurm, "--heartbeat-timeout=5")
    places(run, 2)
    run.expect(r"does not say how the nodes are \(.*denied\), so a node that is being drained")
    if fault == "cut":
        slurm.control("cut", "node01")
    else:
        slurm.set_state("node01", "down")
    run.expect(r"rank 0 of 2 on node0[23]")
    assert finish(slurm, run) == 0
    assert bad_nodes(slurm, run) == ["node01"]
    assert "after 2 attempts in 2 allocations" in history(slurm, run)


@pytest.mark.each_release
@pytest.mark.parametrize("slurm", ["fragile, private"], indirect=True)
def test_an_elastic_job_outlives_a_node_that_fails(slurm):
    slurm.lab.env["TMPDIR"] = "/dev/shm"
    line = f"exec safelaunch --nnodes 1:2 {CASES / 'recovering_job.py'} ''"
    run = slurm.sbatch(f"#SBATCH --no-kill\n{line}", "-N2")
    places(run, 2)
    slurm.set_state("node02", "down")
    assert places(run, 3) == {0: "node01"}
    assert finish(slurm, run) == 0


def with_changed_answers(slurm, edit):
    """As from a release to come: what `scontrol show` prints goes through sed."""
    wrapper = f"""
        #!/bin/bash
        set -o pipefail
        /usr/bin/scontrol "$@" | sed -E {json.dumps(edit)}
    """
    slurm.lab.script(wrapper, "future/scontrol").chmod(0o755)
    return f"PATH={slurm.lab.folder}/future:$PATH"


@pytest.mark.parametrize("slurm", ["fragile"], indirect=True)
@pytest.mark.parametrize(
    ("edit", "lost"),
    [
        (
            "s/=/: /g",
            [
                "cannot look the job up",
                "will keep its ranks",
                "noticed only by its silence",
                "when the allocation ends",
                "whether the job still runs",
                "whether the job can do without node01",
            ],
        ),
        ("s/ExitCode=/Status=/", []),
        ("s/EndTime=[0-9]+/EndTime=soon/", ["when the allocation ends"]),
    ],
    ids=["all", "a field that it does not need", "one that it does"],
)
def test_answers_that_cannot_be_read_stop_no_job(slurm, edit, lost):
    heading = f"{HEADING} --time=60\n{with_changed_answers(slurm, edit)}"
    gate = slurm.lab.gate()
    code = f"requeues or time.sleep(600 * rank) or open('{gate}').read() or sys.exit(94)"
    options = "--heartbeat-timeout=5", "--warn-before=60"
    run = submit(slurm, *options, code=code, nodes=2, heading=heading)
    run.expect("rank . of 2", 2)
    slurm.set_state("node01", "drain")  # a job that cannot read its answers excludes no node
    gate.write_text("")
    run.expect("rank . of 2", 4)
    first = run.output.partition("job 1 is requeued")[0]
    assert finish(slurm, run) == 0
    assert "succeeded" in history(slurm, run).partition("\n")[0]
    notices = re.findall(r"safelaunch: (?:warning: cannot|SLURM does not say).*", first)
    assert [sum(words in each for each in notices) for words in lost] == [1] * len(lost)
    assert len(notices) == len(lost)


@pytest.mark.parametrize("slurm", ["fragile, plain"], indirect=True)
def test_without_a_step_manager_a_batch_host_that_is_set_down_is_replaced(slurm):
    """26.05 lets the batch script run on there, so the head swaps a spare in."""
    run = submit(slurm, "--heartbeat-timeout=5")
    places(run, 2)
    slurm.set_state("node01", "down")
    run.expect(r"rank 0 of 2 on node0[23]")
    assert finish(slurm, run) == 0
    assert "succeeded" in history(slurm, run) and bad_nodes(slurm, run) == ["node01"]
