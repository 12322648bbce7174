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
    job_id: str
    nodes: int

    @classmethod
    def from_environment(cls, variables: Mapping[str, str]) -> "Allocation | None":
        if "SLURM_JOB_ID" not in variables or "SLURM_JOB_NUM_NODES" not in variables:
            return None
        return cls(variables["SLURM_JOB_ID"], _number(variables, "SLURM_JOB_NUM_NODES"))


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
        step_id = _number(variables, "SLURM_STEP_ID")
        if not 0 <= step_id < FIRST_SPECIAL_STEP_ID or "SLURM_PTY_PORT" in variables:
            return None
        try:
            hosts = hostlist.expand(variables["SLURM_STEP_NODELIST"])
        except ValueError as error:
            raise LaunchError(f"SLURM_STEP_NODELIST is not a node list: {error}") from None
        return cls(
            f"{variables['SLURM_JOB_ID']}.{step_id}.{variables.get('SLURM_RESTART_COUNT', 0)}",
            tuple(hosts),
            _number(variables, "SLURM_STEP_NUM_TASKS"),
            _number(variables, "SLURM_PROCID"),
        )

    @property
    def ports(self) -> tuple[int, ...]:
        """Every task works out the same few, and the head takes the first that is free."""
        digests = (hashlib.sha256(f"{self.name}/{n}".encode()).digest() for n in range(PORTS_TRIED))
        return tuple(PORTS[int.from_bytes(digest, "big") % len(PORTS)] for digest in digests)


def _number(variables: Mapping[str, str], name: str) -> int:
    try:
        return int(variables[name])
    except ValueError:
        raise LaunchError(f"{name} is {variables[name]!r}, not a number; unset it") from None
