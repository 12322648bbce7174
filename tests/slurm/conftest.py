"""A real two-node SLURM in network namespaces: one for each of pytest's workers."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import ROOT, SAFELAUNCH, skip_outside_ci

MINISLURM = ROOT / "scripts" / "minislurm"


@pytest.fixture(scope="session")
def cluster_folder():
    if os.geteuid() != 0:
        skip_outside_ci("the test cluster needs root, to make network namespaces")
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip"))):
        skip_outside_ci("the test cluster needs Debian's slurm-wlm, munge and iproute2")
    folder = tempfile.mkdtemp(prefix="minislurm-")
    yield folder
    subprocess.run([MINISLURM, "down"], env=os.environ | {"MINISLURM_DIR": folder}, check=True)


class Cluster:
    def __init__(self, lab, folder):
        self.lab = lab
        lab.env["MINISLURM_DIR"] = folder
        lab.env["PATH"] = f"{Path(SAFELAUNCH).parent}:{lab.env['PATH']}"

    def control(self, *arguments, **variables):
        env = os.environ | {"MINISLURM_DIR": self.lab.env["MINISLURM_DIR"]} | variables
        return subprocess.run(
            [MINISLURM, *map(str, arguments)], env=env, check=True, text=True, capture_output=True
        ).stdout

    def login(self, *command, **options):
        return self.lab.command(MINISLURM, "run", *command, **options)

    def on(self, node, *command, **options):
        return self.lab.command(MINISLURM, "on", node, *command, **options)

    def sbatch(self, body, *options):
        script = self.lab.script(f"#!/bin/bash\n{body}\n", f"job{len(self.lab.runs)}.sbatch")
        return self.submit(*options, script)

    def submit(self, *arguments):
        """Follows the job's log, and exits with its code once it has left the queue."""
        log = self.lab.folder / f"job{len(self.lab.runs)}.log"
        submit = ["sbatch", "--parsable", "--open-mode=append", f"--output={log}", *arguments]
        shell = f"""
            touch {log}; job=$({shlex.join(map(str, submit))}) || exit; echo "job $job"
            while [ -n "$(squeue -h -j $job)" ]; do sleep 0.2; done &
            tail --pid=$! --sleep-interval=0.1 -n+1 -f {log}
            exit $(scontrol show job $job | grep -oP ' ExitCode=\\K\\d+' | sort | tail -1)
        """
        run = self.login("sh", "-c", shell)
        run.job = run.expect(r"job (\d+)")[0]
        return run

    def set_state(self, node, state):
        self.ask("scontrol", "update", f"NodeName={node}", f"State={state}", "Reason=a bad fan")

    def ask(self, *command):
        return self.control("run", *command)


PREEMPTION = """
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=cheap Nodes=ALL PriorityTier=0 GraceTime=600
"""
VARIANTS = {
    "cgroup": ([], {}),
    "linuxproc": ([], {"MINISLURM_PROCTRACK": "linuxproc"}),
    "debian-hosts": (["--debian-hosts"], {}),
    "three nodes": (["3"], {}),
    "preemption": ([], {"MINISLURM_CONF": PREEMPTION}),
    # A node that is DOWN stays so, and one that is silent is soon noticed.
    "fragile": (["4"], {"MINISLURM_CONF": "ReturnToService=0\nSlurmdTimeout=10\nMessageTimeout=5"}),
    "gpus": ([], {"MINISLURM_GPUS": "2"}),
    "bound": ([], {"MINISLURM_GPUS": "2", "MINISLURM_CONF": "TaskPlugin=task/affinity"}),
}


@pytest.fixture
def slurm(lab, cluster_folder, request):
    """Parametrise it indirectly with one of `VARIANTS`."""
    cluster = Cluster(lab, cluster_folder)
    options, variables = VARIANTS[getattr(request, "param", "cgroup")]
    cluster.control("up", *options, **variables)
    yield cluster
    if getattr(request, "param", None) == "fragile":
        cluster.control("down")
    else:
        cluster.ask("scancel", "--user=root")
