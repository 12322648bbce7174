"""Checks the options that shape our srun: `--per-task`, `--srun-args` and `--agent-prefix`."""

import re
import shlex

from safelaunch.cli.options import Options
from safelaunch.cli.rendezvous import names_no_place
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.slurm.allocation import Allocation
from safelaunch_agent.slurm.step import Step

TASK_COUNTS = r"-[nN].*|--(nodes|ntasks|tasks-per-node)\b.*"
CONTAINERS = ("--container", "--no-container", "--environment")


def shaping_option(options: Options) -> str | None:
    given = {
        "--per-task": options.per_task,
        "--srun-args": options.srun_args.strip(),
        "--agent-prefix": options.agent_prefix.strip(),
    }
    return next(filter(given.get, given), None)


def check(options: Options, allocation: Allocation | None, step: Step | None) -> None:
    if not (flag := shaping_option(options)):
        return
    if allocation is None:
        raise LaunchError(f"{flag} needs a SLURM job; run it under sbatch or salloc")
    if step:
        raise LaunchError(f"with {flag}, safelaunch starts srun itself; take `srun` out before it")
    if not names_no_place(options) or options.local_cluster:
        raise LaunchError(
            f"with {flag}, srun places the nodes; "
            "drop the options for an address, a node rank or a local cluster"
        )
    if options.per_task:
        _check_per_task(options, allocation)
    elif counts := [each for each in srun_options(options) if re.fullmatch(TASK_COUNTS, each)]:
        raise LaunchError(
            f"--srun-args cannot have {counts[0]}, since each node gets one agent; "
            "give --nnodes and --nproc-per-node, or --per-task"
        )
    agent_prefix(options)


def srun_options(options: Options) -> list[str]:
    words = _split("--srun-args", options.srun_args)
    if words and not words[0].startswith("-"):
        raise LaunchError(
            f"--srun-args begins with {words[0]!r}, which is no option; "
            "a command belongs in --agent-prefix"
        )
    return words


def srun_options_outside_containers(options: Options) -> list[str]:
    """For a step that only looks at its tasks: an image can take minutes to start."""
    kept, is_kept = [], True
    for word in srun_options(options):
        if word.startswith("-"):  # else it is the last option's value
            is_kept = not word.startswith(CONTAINERS)
        if is_kept:
            kept.append(word)
    return kept


def agent_prefix(options: Options) -> list[str]:
    return _split("--agent-prefix", options.agent_prefix)


def _check_per_task(options: Options, allocation: Allocation) -> None:
    for flag, is_given, mend in [
        ("--nproc-per-node", options.nproc_per_node != "1", "#SBATCH --ntasks-per-node"),
        ("--virtual-local-rank", options.virtual_local_rank, "#SBATCH --gpus-per-task"),
        ("--numa-binding", options.numa_binding, "--srun-args --cpu-bind=..."),
        ("--master-port", options.master_port, "export MASTER_PORT"),
    ]:
        if is_given:
            raise LaunchError(f"--per-task and {flag} exclude each other; use {mend}")
    if len(allocation.groups) > 1:
        raise LaunchError("--per-task cannot run a heterogeneous job; use --nproc-per-node")


def _split(flag: str, text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise LaunchError(f"{flag} cannot be split into words: {str(error).lower()}") from None
    if ":" in words:
        raise LaunchError(f"{flag} cannot have a lone ':', which would start a second step")
    return words
