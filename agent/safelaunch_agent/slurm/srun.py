"""The command lines and variables with which we start steps."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch_agent.slurm import commands
from safelaunch_agent.slurm.allocation import Allocation

# srun reads these as options. They describe the tasks that the job asked for, and would confine an
# agent to one task's share of its node.
TASK_VARIABLES = (
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_CPU_BIND",
    "SLURM_GPU_BIND",
    "SLURM_MEM_BIND",
    "SLURM_TRES_BIND",
)

IN_A_SHELL = "SLURM_PTY_PORT"  # by which an agent would take its step for somebody's shell

READ_BY_SCRIPTS = ("SLURM_CPUS_PER_TASK", "SLURM_GPUS", "SLURM_JOB_NAME")
GPUS_IN_ALL = "SLURM_GPUS"  # srun would ask for as many, beside those on each node


@dataclass(frozen=True)
class StepPlan:
    name: str
    wait: int  # for the other tasks, once one has ended; 0 is for ever
    recovers: bool
    users_options: Sequence[str]
    program: Sequence[str]

    @property
    def options(self) -> list[str]:
        return [
            *with_defaults(self.users_options),
            f"--job-name={self.name}",
            "--kill-on-bad-exit=0",  # the agents end each other, and in order
            f"--wait={self.wait}",
            *["--no-kill", "--disable-status"] * self.recovers,
        ]


def with_defaults(users_options: Sequence[str]) -> list[str]:
    is_exclusive = any(each.startswith("--exclus") for each in users_options)  # srun refuses both
    return ["--export=ALL", *["--overlap"] * (not is_exclusive), *users_options]


def one_task_per_node(allocation: Allocation, most: int, step: StepPlan) -> list[str]:
    parts, gpus = [], _gpus_per_node(allocation)
    for group, available in enumerate(allocation.groups):
        if nodes := min(available, most):
            most -= nodes
            parts += [
                ":",
                *[f"--het-group={group}"] * (len(allocation.groups) > 1),
                f"--nodes={nodes}",
                f"--ntasks={nodes}",
                "--ntasks-per-node=1",
                *[f"--gpus-per-node={count}" for count in gpus[group : group + 1] if count],
                *step.options,
                *step.program,
            ]
    return ["srun", *parts[1:]]


def environment(per_task: bool) -> dict[str, str]:
    hidden = (IN_A_SHELL,) if per_task else (*TASK_VARIABLES, IN_A_SHELL)
    variables = {key: value for key, value in os.environ.items() if not key.startswith(hidden)}
    if not per_task:
        variables.pop(GPUS_IN_ALL, None)
    return variables


def hidden_variables() -> dict[str, str]:
    """Those that our step lacks or changes, and that the ranks must have back."""
    return {key: os.environ[key] for key in READ_BY_SCRIPTS if key in os.environ}


def run_beside_job(
    plain_id: str, node: str, program: Sequence[str], timeout: float
) -> subprocess.CompletedProcess[bytes]:
    """In a step of its own, whatever job the caller is in."""
    variables = {
        key: value
        for key, value in os.environ.items()
        if key == "SLURM_CONF" or not key.startswith(("SLURM_", "SRUN_"))
    }
    where = f"--jobid={plain_id}", "--overlap", "-N1", "-n1", f"--nodelist={node}"
    command = ["srun", *where, "--input=none", *program]
    return subprocess.run(command, env=variables, capture_output=True, timeout=timeout)


def _gpus_per_node(allocation: Allocation) -> list[int]:
    """For each group, the fewest on any node. Unasked, a step gets only its tasks' share."""
    per_task_or_job = re.compile(r"SLURM_(GPUS|GPUS_PER_TASK|TRES_PER_TASK)(_HET_GROUP_\d+)?")
    if not any(map(per_task_or_job.fullmatch, os.environ)):
        return []
    try:
        details = commands.run("scontrol", "--details", "show", "job", allocation.job_id)
    except commands.SlurmError:
        return []
    return [
        min(map(_count_gpus, re.findall(r"CPU_IDs=.* GRES=(.*)", group)), default=0)
        for group in re.split(r"(?m)^JobId=", details)[1:]
    ]


def _count_gpus(gres: str) -> int:
    return sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)\(", gres)))
