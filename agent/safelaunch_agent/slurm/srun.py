"""The command lines and variables with which we start steps."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch_agent.model.notices import Sayer, warning
from safelaunch_agent.slurm import commands, config
from safelaunch_agent.slurm.allocation import Allocation
from safelaunch_agent.slurm.answers import SlurmError

# srun reads these as options. They describe the tasks that the job asked for, and would confine an
# agent to one task's share of its node.
TASK_VARIABLES = (
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_CPUS_PER_GPU",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_CPU_BIND",
    "SLURM_GPU_BIND",
    "SLURM_MEM_BIND",
    "SLURM_TRES_BIND",
    "SLURM_HINT",
    "SLURM_MEM_PER_",  # and two of them, as a job that another has submitted may have, are fatal
)

IN_A_SHELL = "SLURM_PTY_PORT"  # by which an agent would take its step for somebody's shell

READ_BY_SCRIPTS = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_PER_GPU",
    "SLURM_GPUS",
    "SLURM_JOB_NAME",
    "SLURM_MEM_PER_CPU",
    "SLURM_MEM_PER_GPU",
    "SLURM_MEM_PER_NODE",
)
GPUS_IN_ALL = "SLURM_GPUS"  # srun would ask for as many, beside those on each node


@dataclass(frozen=True)
class StepPlan:
    name: str
    wait: int  # for the other tasks, once one has ended; 0 is for ever
    survives_loss: bool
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
            *["--no-kill"] * self.survives_loss,  # or one failed node would end the step
            *["--disable-status"] * self.recovers,
        ]


def with_defaults(users_options: Sequence[str]) -> list[str]:
    is_exclusive = any(each.startswith("--exclus") for each in users_options)  # srun refuses both
    return ["--export=ALL", *["--overlap"] * (not is_exclusive), *users_options]


def one_task_per_node(allocation: Allocation, most: int, step: StepPlan, say: Sayer) -> list[str]:
    # From 26.05, srun refuses --gpus-per-node beside GPUs that are asked for as --gres.
    words = " ".join([*step.users_options, f"--gres={os.environ.get('SLURM_GRES', '')}"])
    has_gres = re.search(r"--gres[= ]\S*gpu", words)
    parts, gpus = [], [] if has_gres else _gpus_per_node(allocation, say)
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
        if config.binds_cpus():  # else srun complains. As a variable, it yields to --srun-args.
            variables["SLURM_CPU_BIND"] = "none"
    # Or the agents would be killed along with a rank that runs out of memory, and give no verdict.
    return variables | {"SLURM_OOM_KILL_STEP": "0"}


def hidden_variables() -> dict[str, str]:
    """Those that our step lacks or changes, and that the ranks must have back."""
    return {key: os.environ[key] for key in READ_BY_SCRIPTS if key in os.environ}


def beside_job(
    plain_id: str, node: str, program: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """The command and variables for a step of its own, whatever job the caller is in."""
    variables = {
        key: value
        for key, value in os.environ.items()
        if key.startswith("SLURM_CONF") or not key.startswith(("SLURM_", "SRUN_"))
    }
    where = f"--jobid={plain_id}", "--overlap", "-N1", "-n1", f"--nodelist={node}"
    return ["srun", *where, *program], variables


def _gpus_per_node(allocation: Allocation, say: Sayer) -> list[int]:
    """For each group, the fewest on any node. Unasked, a step gets only its tasks' share."""
    per_task_or_job = re.compile(r"SLURM_(GPUS=|GPUS_HET|GPUS_PER_TASK|TRES_PER_TASK.*gpu)")
    if not any(per_task_or_job.match(f"{key}={value}") for key, value in os.environ.items()):
        return []
    try:
        return commands.fewest_gpus(allocation.job_id)
    except SlurmError as error:  # 22.05's scontrol crashes where the site hides its nodes
        here, tasks = allocation.gpus_on_node, os.environ.get("SLURM_TASKS_PER_NODE", "")
        total = os.environ.get(GPUS_IN_ALL, "").rpartition(":")[2]
        is_even = total == str(here * allocation.nodes) if total else "," not in tasks
        if here and is_even and len(allocation.groups) == 1:
            return [here]
        say(
            warning(
                f"cannot learn the job's GPUs on each node ({error}), so some may stay idle; "
                "ask for them with --gpus-per-node"
            )
        )
        return []
