"""What the tests of --recover share."""

import contextlib
import re
import shlex

import psutil
import pytest

from harness import CASES, CTL

on_four_nodes = pytest.mark.parametrize("slurm", ["fragile"], indirect=True)
as_root = pytest.mark.parametrize("slurm", ["root"], indirect=True)
HEADING = "#SBATCH --no-kill --requeue"


def submit(slurm, *options, code="", nodes=3, heading=HEADING, command=()):
    slurm.lab.env["TMPDIR"] = "/dev/shm"  # each node's own: nobody cleans up on one that is killed
    command = map(str, command or (CASES / "recovering_job.py", code))
    words = [slurm.lab.safelaunch, "--recover", "--nnodes=2", *options, *command]
    return slurm.sbatch(f"{heading}\nexec {shlex.join(words)}", f"--nodes={nodes}")


def places(run, count):
    """Each rank with its node, once `count` have started: those of the latest attempt."""
    started = run.expect(r"rank (\d+) of (\d+) on (node\d+)", count)[:count]
    return {int(rank): node for rank, _, node in started[-int(started[-1][1]) :]}


def finish(slurm, run):
    (slurm.lab.folder / "finish").touch()
    return run.finish()


def history(slurm, run):
    report = slurm.login(CTL, "report", run.job)
    assert report.finish() == 0
    return report.output


def bad_nodes(slurm, run):
    return re.findall(r"(?m)^  (node\d+): ", history(slurm, run))


def agent_on(slurm, node):
    for each in slurm.lab.processes():
        with contextlib.suppress(psutil.NoSuchProcess):  # such as the head's scontrol
            is_agent = "python" in each.name() and "safelaunch.main" in str(each.cmdline()[-1:])
            if is_agent and each.environ()["SLURMD_NODENAME"] == node:
                return each
    pytest.fail(f"{node} has no agent")


def helper_of(agent, name):
    return next(
        each for each in psutil.Process(agent.pid).children() if name in str(each.cmdline())
    )
