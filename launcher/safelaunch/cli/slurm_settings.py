"""Checks the options against the allocation."""

import shutil
from dataclasses import replace

from safelaunch.cli.options import Options
from safelaunch_agent.model.job_spec import JobSpec, SlurmJob
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import warning
from safelaunch_agent.output.console import say_now
from safelaunch_agent.probes import gpu_runtime
from safelaunch_agent.slurm import config
from safelaunch_agent.slurm.allocation import Allocation
from safelaunch_agent.slurm.step import Step


def job(
    options: Options, allocation: Allocation | None, is_head: bool, is_checked: bool
) -> SlurmJob | None:
    """It `is_checked` if a `safelaunch` of the batch script has started this one."""
    if not 0 <= options.warn_before < float("inf"):
        raise LaunchError(f"--warn-before is {options.warn_before:g}; give a number of seconds")
    if options.max_requeues < 0:
        raise LaunchError(f"--max-requeues is {options.max_requeues}; give 0 or more")
    if allocation is None:
        if is_head and (options.warn_before or options.requeue):
            say_now(warning("--warn-before and --requeue have no effect outside a SLURM job"))
        return None
    end_time = allocation.end_time
    for flag, needed in [
        ("--warn-before", options.warn_before and not end_time),
        ("--requeue", options.requeue),
    ]:
        if needed and not is_checked and not shutil.which("scontrol"):
            raise LaunchError(
                f"{flag} needs scontrol, which is not on PATH; add it, or drop {flag}"
            )
    most = options.max_requeues if options.requeue else None
    return SlurmJob(
        allocation.job_id,
        allocation.plain_id,
        end_time,
        options.warn_before,
        allocation.requeues,
        most,
    )


def without_step(spec: JobSpec, allocation: Allocation) -> JobSpec:
    """For an agent that runs in the batch script, which SLURM does not tell of a preemption."""
    if spec.slurm_job and allocation.is_batch and shutil.which("srun") and config.preempts():
        return replace(spec, slurm_job=replace(spec.slurm_job, stepless_node=allocation.own_node))
    return spec


def warn_of_waste(
    options: Options, allocation: Allocation, step: Step | None, nodes: int, ranks: int
) -> None:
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
    choices = gpu_runtime.visibility().choices()
    gpus = allocation.gpus_on_node if choices is None else len(choices)
    if gpus > ranks and not (step and step.crowded):
        say_now(
            warning(
                f"this node has {gpus} GPUs for {ranks} rank(s); "
                "to use them all, give --nproc-per-node gpu"
            )
        )
