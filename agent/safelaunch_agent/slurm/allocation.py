"""What SLURM's variables say about the job that this process is in."""

from collections.abc import Mapping
from dataclasses import dataclass

from safelaunch_agent.model.launch_error import LaunchError


@dataclass(frozen=True)
class Allocation:
    job_id: str  # an array's task is named by its index, since the plain id may mean them all
    plain_id: str
    groups: tuple[int, ...]  # the number of nodes in each part of a heterogeneous job
    requeues: int
    end_time: float | None  # by the wall clock, from the SLURM versions that tell it
    gpus_on_node: int
    node_list: str = ""
    own_node: str = ""  # empty in salloc's shell
    cluster: str = ""
    is_batch: bool = False
    cpus_on_node: int = 0  # the step's, in one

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
        return cls(
            job_id,
            variables["SLURM_JOB_ID"],
            groups,
            number(variables, "SLURM_RESTART_COUNT"),
            number(variables, "SLURM_JOB_END_TIME") or None,
            number(variables, "SLURM_GPUS_ON_NODE"),
            variables.get("SLURM_JOB_NODELIST", ""),
            variables.get("SLURMD_NODENAME", ""),
            variables.get("SLURM_CLUSTER_NAME", ""),
            variables.get("ENVIRONMENT") == "BATCH",
            number(variables, "SLURM_CPUS_ON_NODE"),
        )

    @property
    def nodes(self) -> int:
        return sum(self.groups)


def number(variables: Mapping[str, str], name: str) -> int:
    """0 if it is not set."""
    try:
        return int(variables.get(name) or 0)
    except ValueError:
        raise LaunchError(f"{name} is {variables[name]!r}, not a number; unset it") from None
