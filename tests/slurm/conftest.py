"""A real two-node SLURM in network namespaces."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import ROOT, SAFELAUNCH, skip_outside_ci

MINISLURM = ROOT / "scripts" / "minislurm"


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.xdist_group("slurm"))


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
        """Follows the job's log, and exits with its code once it has ended."""
        script = self.lab.script(f"#!/bin/bash\n{body}\n", f"job{len(self.lab.runs)}.sbatch")
        log = script.with_suffix(".log")
        submit = ["sbatch", "--wait", "--open-mode=append", f"--output={log}", *options, script]
        shell = (
            f"touch {log}; {shlex.join(map(str, submit))} & "
            f"tail --pid=$! --sleep-interval=0.1 -n+1 -f {log}; wait $!"
        )
        return self.login("sh", "-c", shell)


@pytest.fixture
def slurm(lab, cluster_folder, request):
    """Parametrise it indirectly with a way of tracking processes, or with "debian-hosts"."""
    cluster, variant = Cluster(lab, cluster_folder), getattr(request, "param", None)
    tracking = {"MINISLURM_PROCTRACK": variant} if variant == "linuxproc" else {}
    cluster.control("up", *["--debian-hosts"] * (variant == "debian-hosts"), **tracking)
    yield cluster
    cluster.control("run", "scancel", "--user=root")
