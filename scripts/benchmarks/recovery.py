"""How fast a job on a real SLURM gets over its faults. It needs root, for `scripts/minislurm`."""

import contextlib
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
TRAINING = ROOT / "tests/cases/checkpointed_training.py"
NODES = 5  # two with ranks, and three spares
STEP, GROUPS_TIMEOUT, PATIENCE = 0.1, 10, 120
FAULTS = ("kill a rank", "stall a rank", "kill a node", "kill a rank", "stall a rank", "cut a node")
LINES = {
    "safelaunch": "exec safelaunch --nnodes 2 --recover --preload torch "
    "--hang-timeout 5 --heartbeat-timeout 5",
    # Its c10d backend keeps the nodes beyond --nnodes waiting, and the variable mends its restarts.
    "torchrun": "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 srun --no-kill --kill-on-bad-exit=0 torchrun "
    "--nnodes 2 --max-restarts 100 --rdzv-backend c10d --rdzv-endpoint node01:29400 "
    "--rdzv-conf keep_alive_interval=2,keep_alive_max_attempt=3",
}


class Job:
    def __init__(self, folder: Path, launcher: str) -> None:
        self.folder = folder
        self._variables = os.environ | {
            "MINISLURM_DIR": str(folder / "slurm"),
            "MINISLURM_CONF": "ReturnToService=0",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "XDG_STATE_HOME": str(folder),
            "TMPDIR": "/dev/shm",
        }
        line = f"{LINES[launcher]} {TRAINING} {10**9} {STEP} {GROUPS_TIMEOUT}"
        (folder / "job").write_text(f"#!/bin/bash\n#SBATCH --nodes={NODES} --no-kill\n{line}\n")
        (folder / "log").touch()

    def cluster(self, *arguments: object) -> None:
        command = [ROOT / "scripts/minislurm", *map(str, arguments)]
        subprocess.run(
            command, env=self._variables, cwd=self.folder, check=True, stdout=subprocess.DEVNULL
        )

    def find(self, pattern: str, count: int = 0) -> list:
        deadline = time.monotonic() + PATIENCE
        while len(found := re.findall(pattern, log := (self.folder / "log").read_text())) < count:
            if time.monotonic() > deadline:
                raise TimeoutError(f"no {pattern!r} in:\n{log[-3000:]}")
            time.sleep(0.05)
        return found

    def ranks(self, count: int = 0) -> list[tuple[str, ...]]:
        """Each start's rank, pid, node, and the time of its first collective."""
        return self.find(r"rank (\d) is (\d+) on (\S+) at (\S+)\n", count)

    def process_of(self, pid: str) -> psutil.Process:
        process = psutil.Process(int(pid))
        if process.cwd() != str(self.folder):  # the pid is another's by now
            raise psutil.NoSuchProcess(process.pid)
        return process


@contextlib.contextmanager
def _running(launcher: str) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder), launcher)
        try:
            job.cluster("up", NODES)
            job.cluster("run", "sbatch", "--output=log", "--open-mode=append", "job")
            job.find("step 20 ", 1)
            yield job
        finally:
            job.cluster("down")


def swap(rank: int) -> float:
    """From the death of that rank's agent to the next attempt's first collective."""
    with _running("safelaunch") as job:
        (pid,) = (pid for number, pid, *_ in job.ranks() if int(number) == rank)
        agent = job.process_of(pid).parents()[1]
        began = time.time()
        agent.kill()
        return max(float(each[-1]) for each in job.ranks(4)) - began


def share_of_kept_steps(launcher: str) -> float:
    """In percent, with one of `FAULTS` in the middle of each minute."""
    with _running(launcher) as job:
        before, began = _steps(job)[-1]
        for minute, fault in enumerate(FAULTS):
            time.sleep(began + 60 * minute + 30 - time.time())
            _strike(job, fault)
        time.sleep(began + 60 * len(FAULTS) - time.time())
        steps = _steps(job)
    usual = statistics.median(b[1] - a[1] for a, b in itertools.pairwise(steps))
    return 100 * (steps[-1][0] - before) * usual / (60 * len(FAULTS))


def _steps(job: Job) -> list[tuple[int, float]]:
    return [(int(step), float(at)) for step, at in job.find(r"step (\d+) at (\S+)\n")]


def _strike(job: Job, fault: str) -> None:
    """Never the batch host, whose loss would measure SLURM's queue."""
    rank, pid, node, _ = next(each for each in reversed(job.ranks()) if each[2] != "node01")
    if fault == "stall a rank":
        (job.folder / f"stall{rank}").touch()
    elif fault == "kill a rank":
        with contextlib.suppress(psutil.Error):  # the job has not got over the last fault
            job.process_of(pid).kill()
    else:
        job.cluster(fault.split()[0], node)
