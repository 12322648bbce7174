"""A rank's command line and variables: torchrun's, and those that start our part in it."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from string import Template

import msgspec

from safelaunch_agent.model.job_spec import Command, JobSpec
from safelaunch_agent.model.messages import Placement
from safelaunch_agent.model.rank_messages import CONFIG_VARIABLE, RankConfig
from safelaunch_agent.probes import node_facts
from safelaunch_agent.process.guard_messages import PRELOAD_VARIABLE
from safelaunch_agent.slurm import tasks

CHECK = "from safelaunch_agent.probes.preflight_process import main; main()"
STARTUP_FOLDER = str(Path(__file__).parents[1] / "rank" / "site")
AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
NCCL_TIMING = ("TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING")


@dataclass(frozen=True)
class Preload:
    """The guard is started as a rank would be, so that a fork of it can go on as one."""

    modules: tuple[str, ...]
    argv: list[str]
    variables: dict[str, str]


def argv(command: Command, local_rank: int) -> list[str]:
    if not command.has_macros:
        return [*command.program, *command.arguments]
    expanded = (Template(each).safe_substitute(local_rank=local_rank) for each in command.arguments)
    return [*command.program, *expanded]


def check_command(spec: JobSpec) -> Command:
    """With the script's own interpreter, since that is the one whose torch counts."""
    command = spec.command
    python = command.program[0] if command.is_python else sys.executable
    sharers = "1" if spec.devices else str(spec.ranks)  # of the GPUs that a rank can see
    arguments = node_facts.script_of(command), sharers, spec.checkpoint_dir or ""
    return Command((python, "-u", "-c", CHECK), arguments, True, script=None, has_macros=False)


def shared_variables(spec: JobSpec) -> dict[str, str]:
    """Those that are known before the nodes meet, and so also to preloaded modules."""
    # Only then does NCCL's recorder tell a GPU that waits in a collective from one that has not
    # come to it. It costs an event for each collective, so it is not on by default.
    looks = spec.instrument and (spec.timeouts.ends_hangs or spec.recovery is not None)
    timed = looks and not any(name in os.environ for name in NCCL_TIMING)
    return {
        **({NCCL_TIMING[0]: "1"} if timed else {}),
        **spec.environment,
        **({} if spec.per_task else {"LOCAL_WORLD_SIZE": str(spec.ranks), AGENT_STORE: "True"}),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }


def torchrun_variables(spec: JobSpec, placement: Placement, local_rank: int) -> dict[str, str]:
    variables: dict[str, object] = {
        **shared_variables(spec),
        "RANK": placement.first_rank + local_rank,
        "WORLD_SIZE": placement.world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": spec.ranks,
        "GROUP_RANK": placement.node_rank,
        "GROUP_WORLD_SIZE": placement.nodes,
        "ROLE_NAME": spec.role,
        "ROLE_RANK": placement.first_role_rank + local_rank,
        "ROLE_WORLD_SIZE": placement.role_size,
        "MASTER_ADDR": placement.master_addr,
        "MASTER_PORT": placement.master_port,
        "TORCHELASTIC_RUN_ID": placement.run_id,
        "TORCHELASTIC_RESTART_COUNT": placement.restarts,
        "TORCHELASTIC_MAX_RESTARTS": placement.max_restarts,
    }
    if spec.devices:
        variables |= {"LOCAL_RANK": 0, **spec.devices[local_rank]}
    if spec.per_task and placement.checking:
        variables[AGENT_STORE] = True
    elif spec.per_task:
        variables |= spec.per_task.variables[local_rank]
        variables |= tasks.numbering(placement, local_rank, spec.ranks)
        variables["MASTER_PORT"] = spec.per_task.port
        if "MASTER_ADDR" in os.environ and not spec.nodes_may_change:
            variables["MASTER_ADDR"] = os.environ["MASTER_ADDR"]
        # By the run's id, Lightning would take it that this is not SLURM.
        for name in ("TORCHELASTIC_RUN_ID", *spec.per_task.withheld):
            del variables[name]
    return {name: str(value) for name, value in variables.items()}


def startup_variables(config: RankConfig) -> dict[str, str]:
    """`rank/site/sitecustomize.py` reads them."""
    return {CONFIG_VARIABLE: f"- {msgspec.json.encode(config).decode()}", **_python_path()}


def preload(spec: JobSpec) -> Preload | None:
    if not spec.preload:
        return None
    variables = shared_variables(spec) | _python_path() | {PRELOAD_VARIABLE: "1"}
    return Preload(spec.preload, argv(spec.command, 0), variables)


def _python_path() -> dict[str, str]:
    return {"PYTHONPATH": ":".join(filter(None, [STARTUP_FOLDER, os.environ.get("PYTHONPATH")]))}
