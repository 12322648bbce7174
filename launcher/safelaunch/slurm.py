"""What SLURM's variables say about where this process runs."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from safelaunch import hostlist
from safelaunch_agent.runtime.spec import LaunchError

FIRST_SPECIAL_STEP_ID = 0xFFFFFFF0  # the batch script, salloc's interactive step and their kin

# Below the kernel's ephemeral ports, and clear of torchrun's 29400 and 29500.
PORTS = range(20000, 29000)
PORTS_TRIED = 8


@dataclass(frozen=True)
class Allocation:
    job_id: str  # an array's task is named by its index, since the plain id may mean them all
    groups: tuple[int, ...]  # the number of nodes in each part of a heterogeneous job
    requeues: int

    @classmethod
    def from_environment(cls, variables: Mapping[str, str]) -> "Allocation | None":
        if "SLURM_JOB_ID" not in variables or "SLURM_JOB_NUM_NODES" not in variables:
            return None
        job_id = variables.get("SLURM_HET_JOB_ID") or variables["SLURM_JOB_ID"]
        if "SLURM_ARRAY_JOB_ID" in variables and "SLURM_ARRAY_TASK_ID" in variables:
            job_id = f"{variables['SLURM_ARRAY_JOB_ID']}_{variables['SLURM_ARRAY_TASK_ID']}"
        parts = (
            f"SLURM_JOB_NUM_NODES_HET_GROUP_{n}" for n in range(number(variables, "SLURM_HET_SIZE"))
        )
        names = [name for name in parts if name in variables] or ["SLURM_JOB_NUM_NODES"]
        groups = tuple(number(variables, name) for name in names)
        return cls(job_id, groups, number(variables, "SLURM_RESTART_COUNT"))

    @property
    def nodes(self) -> int:
        return sum(self.groups)


@dataclass(frozen=True)
class Step:
    name: str  # unique in the cluster, also across requeues
    hosts: tuple[str, ...]
    tasks: int
    task: int

    @classmethod
    def from_environment(cls, variables: Mapping[str, str]) -> "Step | None":
        """None also for a step that is only somebody's shell, as under `srun --pty bash`."""
        needed = ("JOB_ID", "STEP_ID", "STEP_NODELIST", "STEP_NUM_TASKS", "PROCID")
        if any(f"SLURM_{name}" not in variables for name in needed):
            return None
        step_id = number(variables, "SLURM_STEP_ID")
        if not 0 <= step_id < FIRST_SPECIAL_STEP_ID or "SLURM_PTY_PORT" in variables:
            return None
        try:
            hosts = hostlist.expand(variables["SLURM_STEP_NODELIST"])
        except ValueError as error:
            raise LaunchError(f"SLURM_STEP_NODELIST is not a node list: {error}") from None
        return cls(
            f"{variables['SLURM_JOB_ID']}.{step_id}.{number(variables, 'SLURM_RESTART_COUNT')}",
            tuple(hosts),
            number(variables, "SLURM_STEP_NUM_TASKS"),
            number(variables, "SLURM_PROCID"),
        )

    @property
    def crowded(self) -> bool:
        return self.tasks > len(self.hosts)

    @property
    def ports(self) -> tuple[int, ...]:
        """Every task works out the same few, and the head takes the first that is free."""
        digests = (hashlib.sha256(f"{self.name}/{n}".encode()).digest() for n in range(PORTS_TRIED))
        return tuple(PORTS[int.from_bytes(digest, "big") % len(PORTS)] for digest in digests)


def number(variables: Mapping[str, str], name: str) -> int:
    """0 if it is not set."""
    try:
        return int(variables.get(name) or 0)
    except ValueError:
        raise LaunchError(f"{name} is {variables[name]!r}, not a number; unset it") from None
