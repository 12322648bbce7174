"""The settings that follow from the cluster and from the allocation."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from safelaunch import slurm
from safelaunch.options import Options
from safelaunch_agent.runtime import slurm_commands
from safelaunch_agent.runtime.console import say_now
from safelaunch_agent.runtime.spec import LaunchError, SlurmJob

CONFIG_FILES = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
STOCK_KILL_WAIT = 30
TIME_TO_REPORT = 2.0
CONFIG_TIMEOUT = 5.0


def grace_after_term() -> float:
    kill_wait = _kill_wait()
    return max(kill_wait - TIME_TO_REPORT, kill_wait / 2, 1.0)


def _kill_wait() -> int:
    """From the file where we can: a thousand agents should not all ask the controller."""
    config = None
    for path in filter(None, (os.environ.get("SLURM_CONF"), *CONFIG_FILES)):
        with contextlib.suppress(OSError):
            config = Path(path).read_text(errors="replace")
            break
    if config is None or re.search(r"(?im)^\s*include\s", config):
        with contextlib.suppress(slurm_commands.SlurmError):
            config = slurm_commands.run("scontrol", "show", "config", timeout=CONFIG_TIMEOUT)
    values = re.findall(r"(?im)^[^#\n]*?\bKillWait\s*=\s*(\d+)", config or "")
    return int(values[-1]) if values else STOCK_KILL_WAIT


def job(options: Options, allocation: slurm.Allocation | None, is_head: bool) -> SlurmJob | None:
    if not 0 <= options.warn_before < float("inf"):
        raise LaunchError(f"--warn-before is {options.warn_before:g}; give a number of seconds")
    if options.max_requeues < 0:
        raise LaunchError(f"--max-requeues is {options.max_requeues}; give 0 or more")
    if allocation is None:
        if is_head and (options.warn_before or options.requeue):
            say_now("warning: --warn-before and --requeue have no effect outside a SLURM job")
        return None
    end_time = slurm.number(os.environ, "SLURM_JOB_END_TIME") or None
    for flag, needed, command in [
        ("--warn-before", options.warn_before and not end_time, "squeue"),
        ("--requeue", options.requeue, "squeue"),
        ("--requeue", options.requeue, "scontrol"),
    ]:
        if needed and not shutil.which(command):
            raise LaunchError(
                f"{flag} needs {command}, which is not on PATH; add it, or drop {flag}"
            )
    most = options.max_requeues if options.requeue else None
    return SlurmJob(allocation.job_id, end_time, options.warn_before, allocation.requeues, most)


def warn_of_waste(options: Options, step: slurm.Step | None, nodes: int, ranks: int) -> None:
    """Only the first task speaks, since all share one log."""
    if step and step.task:
        return
    if step and step.tasks > 1 and nodes == 1 and options.nnodes in (None, "auto"):
        say_now(
            f"warning: srun's {step.tasks} tasks run as independent jobs, since --nnodes is 1; "
            "for one job, give --nnodes auto and srun --ntasks-per-node=1"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = slurm.number(os.environ, "SLURM_GPUS_ON_NODE")
    if visible is not None:
        gpus = len([each for each in visible.split(",") if each not in ("", "NoDevFiles", "-1")])
    if gpus > ranks and not (step and step.crowded):
        say_now(
            f"warning: this node has {gpus} GPUs for {ranks} rank(s); "
            "to use them all, give --nproc-per-node gpu"
        )
