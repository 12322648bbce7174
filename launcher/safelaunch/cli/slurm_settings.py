"""Checks the options against the allocation."""

import shutil
import signal
from dataclasses import replace
from pathlib import Path

from safelaunch.cli.options import Options
from safelaunch_agent.model.job_spec import JobSpec, SlurmJob
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import warning
from safelaunch_agent.model.set_up import Holding
from safelaunch_agent.output import history_folder
from safelaunch_agent.output.console import say_now
from safelaunch_agent.probes import gpu_runtime
from safelaunch_agent.slurm import config
from safelaunch_agent.slurm.allocation import Allocation
from safelaunch_agent.slurm.step import Step

USUAL_REQUEUES = 10
# None can handle the first two. Each rank has a handler for the others, which ends it.
NO_WARNINGS = ("KILL", "STOP", "INT", "SEGV", "FPE", "ABRT", "BUS", "ILL")


def job(
    options: Options, allocation: Allocation | None, is_head: bool, is_checked: bool
) -> SlurmJob | None:
    """It `is_checked` if a `safelaunch` of the batch script has started this one."""
    if not 0 <= options.warn_before < float("inf"):
        raise LaunchError(f"--warn-before is {options.warn_before:g}; give a number of seconds")
    warn_signal = _warn_signal(options.warn_signal)
    if (options.max_requeues or 0) < 0:
        raise LaunchError(f"--max-requeues is {options.max_requeues}; give 0 or more")
    if allocation is None:
        if is_head and (options.warn_before or options.requeue):
            say_now(warning("--warn-before and --requeue have no effect outside a SLURM job"))
        return None
    if is_head and not is_checked and warn_signal != signal.SIGUSR1 and not options.warn_before:
        say_now(warning("--warn-signal has no effect without --warn-before"))
    end_time = allocation.end_time
    for flag, needed in [
        ("--warn-before", options.warn_before and not end_time),
        ("--requeue", options.requeue),
    ]:
        if needed and not is_checked and not shutil.which("scontrol"):
            raise LaunchError(
                f"{flag} needs scontrol, which is not on PATH; add it, or drop {flag}"
            )
    most = USUAL_REQUEUES if options.max_requeues is None else options.max_requeues
    root = Path(options.history_dir or history_folder.default_root()).absolute()
    return SlurmJob(
        allocation.job_id,
        allocation.plain_id,
        end_time,
        options.warn_before,
        allocation.requeues,
        most if options.requeue else None,
        warn_signal,
        counts_every_requeue=options.max_requeues is not None,
        history_folder=str(history_folder.folder_of(root, allocation.cluster, allocation.job_id)),
    )


def _warn_signal(name: str) -> int:
    bare = name.strip().upper().removeprefix("SIG")
    for number in signal.Signals:
        if bare in (number.name[3:], str(number.value)) and number.name[3:] not in NO_WARNINGS:
            return number.value
    raise LaunchError(f"--warn-signal is {name!r}; give a signal such as USR2 or TERM")


def without_step(spec: JobSpec, allocation: Allocation) -> JobSpec:
    """For an agent that runs in the batch script, which SLURM does not tell of a preemption."""
    if spec.slurm_job and allocation.is_batch and shutil.which("srun") and config.preempts():
        return replace(spec, slurm_job=replace(spec.slurm_job, stepless_node=allocation.own_node))
    return spec


def warn_of_step(options: Options, step: Step | None, nodes: int) -> None:
    """Only the first task speaks, since all share one log."""
    if step and step.node_rank:
        return
    if options.recover and not shutil.which("scontrol"):
        say_now(
            warning(
                "the agents have no SLURM commands, so if the batch host is lost, "
                "nobody can requeue the job"
            )
        )
    if options.per_task:
        return
    if step and step.tasks > 1 and nodes == 1 and options.nnodes in (None, "auto"):
        say_now(
            warning(
                f"srun's {step.tasks} tasks run as independent jobs, since --nnodes is 1; "
                "for one job, give --nnodes auto and srun --ntasks-per-node=1"
            )
        )


def with_holding(spec: JobSpec, allocation: Allocation, step: Step | None) -> JobSpec:
    choices = gpu_runtime.visibility().choices()
    gpus = allocation.gpus_on_node if choices is None else len(choices)
    are_shared = spec.per_task or (step and step.crowded)
    return replace(spec, holding=Holding(allocation.cpus_on_node, 0 if are_shared else gpus))
