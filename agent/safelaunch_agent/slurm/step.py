"""From the variables of srun's step to this agent's node rank, and to where the head is."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count

from safelaunch_agent.model import hostlist
from safelaunch_agent.model.job_spec import Rendezvous
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.slurm.allocation import number

FIRST_SPECIAL_STEP_ID = 0xFFFFFFF0  # the batch script, salloc's interactive step and their kin

# Below the kernel's ephemeral ports, and clear of torchrun's 29400 and 29500.
PORTS = range(20000, 29000)
PORTS_TRIED = 8


@dataclass(frozen=True)
class Step:
    name: str  # unique in the cluster, also across requeues
    hosts: tuple[str, ...]
    tasks: int
    node_rank: int  # SLURM_PROCID, since each task is one node's agent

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

    def with_first_tasks_only(self) -> "Step":
        """Under `--per-task` the other tasks of each node have left at once."""
        node_rank = number(os.environ, "SLURM_NODEID")
        return dataclasses.replace(self, tasks=len(self.hosts), node_rank=node_rank)

    @property
    def ports(self) -> tuple[int, ...]:
        """Every task works out the same few, and the head takes the first that is free."""
        return tuple(map(self._port, range(PORTS_TRIED)))

    @property
    def port_for_script(self) -> int:
        return next(each for n in count(PORTS_TRIED) if (each := self._port(n)) not in self.ports)

    def _port(self, index: int) -> int:
        digest = hashlib.sha256(f"{self.name}/{index}".encode()).digest()
        return PORTS[int.from_bytes(digest, "big") % len(PORTS)]

    def rendezvous(self, base: Rendezvous, given_node_rank: int | None) -> Rendezvous:
        """In an elastic job the head gives the places, since any node may go."""
        node_rank = self.node_rank if given_node_rank is None else given_node_rank
        return dataclasses.replace(
            base,
            max_nodes=min(base.max_nodes, self.tasks),
            job_id=f"{base.job_id}@{self.name}",
            host=self.hosts[0],
            ports=self.ports,
            agents=self.tasks,  # the job's id keeps any other step out
            host_is_slurms=True,
            is_head=node_rank == 0,
            node_rank=None if base.is_elastic else node_rank,
        )


def launch_node_address() -> str:
    """Of the node on which srun runs; empty outside a step."""
    return os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "")
