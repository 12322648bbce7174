"""A real SLURM in network namespaces: one for each of pytest's workers.

Unless a test's variant says otherwise, it is set up as at a strict site, and jobs are not root's.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from gpu_lab import HOME as MINIGPU_HOME
from harness import ROOT, SAFELAUNCH, skip_outside_ci

MINISLURM = ROOT / "scripts" / "minislurm"
SUITES = {"newest": "sid", "24.11": "trixie", "22.05": "bookworm"}
SITE = {"bind-cpus", "cgroups", "private", "hidden", "stepmgr", "rate-limit"}
TOO_NEW = {"22.05": {"stepmgr", "rate-limit"}}


@dataclass(frozen=True)
class Variant:
    nodes: int = 2
    switches: frozenset = frozenset(SITE)
    variables: dict = field(default_factory=dict)
    as_root: bool = False  # for a job that mounts, as a container does
    is_damaged: bool = False  # by its test, so that the next one needs a new cluster


PREEMPTION = """
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=cheap Nodes=ALL PriorityTier=0 GraceTime=600
PartitionName=again Nodes=ALL PriorityTier=0 GraceTime=600 PreemptMode=REQUEUE
"""
USERS_SIGNAL = "SlurmctldParameters=preempt_send_user_signal"  # the name that all releases know
# A node that is DOWN stays so, and one that is silent is soon noticed.
FRAGILE = {"MINISLURM_CONF": "ReturnToService=0\nSlurmdTimeout=10\nMessageTimeout=5"}
GPUS = {"MINISLURM_GPUS": "2"}
# The first two have a feature, a partition, more GPUs and more memory, and are preferred.
UNLIKE_NODES = GPUS | {
    "MINISLURM_NODES": "Features=fast;Features=fast" + ";Gres=gpu:1 RealMemory=8000 Weight=9" * 2,
    "MINISLURM_CONF": "DefMemPerCPU=500\nPartitionName=small Nodes=node[01-02] PriorityTier=2",
}
VARIANTS = {
    "cgroup": Variant(),
    "root": Variant(as_root=True),
    "plain": Variant(switches=frozenset()),
    "linuxproc": Variant(switches=frozenset(), variables={"MINISLURM_PROCTRACK": "linuxproc"}),
    "debian-hosts": Variant(switches=SITE | {"debian-hosts"}),
    "three nodes": Variant(3),
    "unlike nodes": Variant(4, variables=UNLIKE_NODES),
    "preemption": Variant(variables={"MINISLURM_CONF": PREEMPTION}),
    "user's signal": Variant(variables={"MINISLURM_CONF": PREEMPTION + USERS_SIGNAL}),
    "fragile": Variant(4, SITE - {"private"}, FRAGILE, is_damaged=True),
    "fragile, root": Variant(4, SITE - {"private"}, FRAGILE, as_root=True, is_damaged=True),
    "fragile, private": Variant(4, variables=FRAGILE, is_damaged=True),
    "fragile, plain": Variant(4, frozenset(), FRAGILE, is_damaged=True),
    "fragile, preemption": Variant(
        4,
        variables={"MINISLURM_CONF": FRAGILE["MINISLURM_CONF"] + PREEMPTION.replace("600", "60")},
        is_damaged=True,
    ),
    "fragile, gpus": Variant(3, variables=FRAGILE | GPUS, is_damaged=True),
    "gpus": Variant(switches=SITE - {"cgroups"}, variables=GPUS),
    # SLURM refuses to bind more tasks than the machine really has CPUs, so this one binds if asked.
    "bound": Variant(
        switches=SITE - {"cgroups", "bind-cpus"},
        variables=GPUS | {"MINISLURM_CONF": "TaskPlugin=task/affinity"},
    ),
    "confined gpus": Variant(variables=GPUS),
}


@pytest.fixture(scope="session")
def cluster_folder():
    if os.geteuid() != 0:
        skip_outside_ci("the test cluster needs root, to make network namespaces")
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip", "patchelf"))):
        skip_outside_ci("the test cluster needs Debian's slurm-wlm, munge, iproute2 and patchelf")
    folder = tempfile.mkdtemp(prefix="minislurm-")
    yield folder
    subprocess.run([MINISLURM, "down"], env=os.environ | {"MINISLURM_DIR": folder}, check=True)


@pytest.fixture(scope="session", params=os.environ.get("TEST_SLURM", "").split() or SUITES)
def release(request):
    """See `_beyond_ci` for which tests run on the older ones."""
    return request.param


class Cluster:
    def __init__(self, lab, folder, release, as_root):
        self.lab = lab
        self.release = release
        self.user = "root" if as_root else "trainer"
        lab.env["MINISLURM_DIR"] = folder
        lab.env["PATH"] = f"{Path(SAFELAUNCH).parent}:{lab.env['PATH']}"

    def control(self, *arguments, **variables):
        env = os.environ | {"MINISLURM_DIR": self.lab.env["MINISLURM_DIR"]} | variables
        return subprocess.check_output([MINISLURM, *map(str, arguments)], env=env, text=True)

    def login(self, *command, **options):
        """As the user who owns the jobs."""
        how = "run" if self.user == "root" else "user"
        return self.lab.command(MINISLURM, how, *command, **options)

    def on(self, node, *command, **options):
        return self.lab.command(MINISLURM, "on", node, *command, **options)

    @property
    def as_user(self):
        """What goes before a command of root's."""
        ids = f"--reuid={self.user}", f"--regid={self.user}", "--clear-groups"
        return "env", f"HOME={self.lab.env['MINISLURM_DIR']}/home", "setpriv", *ids

    def sbatch(self, body, *options):
        script = self.lab.script(f"#!/bin/bash\n{body}\n", f"job{len(self.lab.runs)}.sbatch")
        return self.submit(*options, script)

    def submit(self, *arguments):
        """Follows the job's log, and exits with its code once it has left the queue."""
        log = self.lab.folder / f"job{len(self.lab.runs)}.log"
        options = "--parsable", "--open-mode=append", f"--output={log}"
        submit = [*self.as_user, "sbatch", *options, *arguments]
        shell = f"""
            touch {log}; job=$({shlex.join(map(str, submit))}) || exit; echo "job $job"
            while [ -n "$(squeue -h -j $job)" ]; do sleep 0.2; done &
            tail --pid=$! --sleep-interval=0.1 -n+1 -f {log}
            exit $(scontrol show job $job | grep -oP ' ExitCode=\\K\\d+' | sort | tail -1)
        """
        run = self.lab.command(MINISLURM, "run", "sh", "-c", shell)  # root may ask that often
        run.job = run.expect(r"job (\d+)")[0]
        return run

    def set_state(self, node, state):
        self.ask("scontrol", "update", f"NodeName={node}", f"State={state}", "Reason=a bad fan")

    def ask(self, *command):
        """As the administrator."""
        return self.control("run", *command)

    def print_logs(self):
        """pytest shows them if the test has failed, when the cluster is long gone."""
        for path in sorted(Path(self.lab.env["MINISLURM_DIR"]).glob("*/slurm*d.log")):
            print(f"--- {path}\n{path.read_text(errors='replace')[-6000:]}")


@pytest.fixture
def slurm(lab, cluster_folder, release, tmp_path_factory, request):
    """Parametrise it indirectly with one of `VARIANTS`."""
    variant = VARIANTS[getattr(request, "param", "cgroup")]
    cluster = Cluster(lab, cluster_folder, release, variant.as_root)
    switches = variant.switches - TOO_NEW.get(release, set())
    if not os.path.exists("/sys/fs/cgroup/memory/tasks"):  # minislurm knows only cgroup v1
        switches -= {"cgroups"}
    needed = tmp_path_factory.getbasetemp(), ROOT, sys.prefix, sys.base_prefix, MINIGPU_HOME
    shared = ":".join(str(each) for each in needed if os.path.exists(each))
    for folder, mode in [(needed[0], 0o755), (lab.folder, 0o777), (lab.temp, 0o1777)]:
        folder.chmod(mode)
    cluster.control(
        "up",
        variant.nodes,
        *sorted(f"--{each}" for each in switches),
        MINISLURM_SUITE=SUITES[release],
        MINISLURM_SHARE=shared,
        **variant.variables,
    )
    mask = os.umask(0)  # the test and its job write each other's files
    yield cluster
    os.umask(mask)
    cluster.print_logs()
    if variant.is_damaged:
        cluster.control("down")
    else:
        cluster.ask("scancel", "--partition=main,cheap,again,small")
