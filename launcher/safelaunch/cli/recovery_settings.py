"""Checks `--recover` against the allocation, and opens the job's history."""

import contextlib
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from safelaunch.cli.options import Options
from safelaunch.cli.rendezvous import names_no_place
from safelaunch_agent.model import hostlist
from safelaunch_agent.model.job_history import (
    AllocationBegan,
    AnyEntry,
    JobEnded,
    NodesJudged,
    Requeued,
    bad_nodes,
)
from safelaunch_agent.model.job_spec import Recovery, SlurmJob
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import warning
from safelaunch_agent.model.slurm_states import NodeState
from safelaunch_agent.output import history_folder
from safelaunch_agent.output.console import say_now
from safelaunch_agent.slurm import commands
from safelaunch_agent.slurm.allocation import Allocation
from safelaunch_agent.slurm.answers import SlurmError
from safelaunch_agent.slurm.step import Step

CLOCK_SKEW = 60.0  # between SLURM's controller and a node


@dataclass(frozen=True)
class JobFacts:
    nodes: list[str]  # fewer than SLURM's variables say, if one has failed since
    batch_host: str  # empty under salloc
    may_requeue: bool
    submitted: float = 0.0  # or requeued
    started: float = 0.0


def check(options: Options, allocation: Allocation | None, step: Step | None) -> None:
    if allocation is None:
        raise LaunchError("--recover needs a SLURM job; elsewhere, use --max-restarts")
    if step:
        raise LaunchError("--recover starts srun itself; write `exec safelaunch`, without srun")
    if (
        not names_no_place(options)
        or options.master_port
        or options.local_addr
        or options.local_cluster
    ):
        raise LaunchError(
            "--recover places the nodes itself; drop the options for an address, a port, "
            "a node rank or a local cluster"
        )
    if len(allocation.groups) > 1:
        raise LaunchError("--recover needs nodes that are alike; ask for no heterogeneous job")
    if not shutil.which("scontrol"):
        raise LaunchError("--recover needs scontrol, which is not on PATH; add it")


def ask_slurm(allocation: Allocation) -> JobFacts:
    try:
        job = commands.job(allocation.job_id)
        return JobFacts(job.nodes, job.batch_host, job.may_requeue, job.submitted, job.started)
    except SlurmError as error:
        say_now(warning(f"cannot look the job up ({error}), so SLURM's variables must do"))
        host = allocation.own_node if allocation.is_batch else ""
        return JobFacts(hostlist.expand(allocation.node_list), host, allocation.is_batch)


def plan(options: Options, allocation: Allocation, job: SlurmJob, facts: JobFacts) -> Recovery:
    no_requeue = ""
    if not facts.may_requeue:
        no_requeue = "SLURM does not let the job be requeued"
    elif not options.requeue:
        no_requeue = "--requeue is switched off"
    return Recovery(
        tuple(facts.nodes),
        allocation.own_node,
        facts.batch_host,
        job.history_folder,
        no_requeue,
        allocation.nodes,
    )


def warn_of_gaps(allocation: Allocation, facts: JobFacts) -> None:
    if not facts.batch_host:
        say_now(warning("outside sbatch, --recover cannot requeue, and needs salloc --no-kill"))
        return
    if not facts.may_requeue:
        say_now(warning("this job cannot be requeued for other nodes; add: #SBATCH --requeue"))
    try:
        if not commands.has_no_kill(allocation.job_id):
            say_now(
                warning(
                    "SLURM ends the whole job when one node fails, unless sbatch was given "
                    "--no-kill; add: #SBATCH --no-kill"
                )
            )
    except SlurmError as error:
        say_now(warning(f"cannot see whether the job has --no-kill: {error}"))


def open_history(
    recovery: Recovery, options: Options, facts: JobFacts, requeues: int
) -> list[AnyEntry]:
    """What is on record, and then this allocation's start."""
    folder = Path(recovery.history_folder)
    past = history_folder.read(folder)
    try:
        if past and not requeues and _is_of_an_earlier_job(past, facts):
            history_folder.set_aside(folder)
            past = []
        words = history_folder.as_text(options.command or ())
        began = AllocationBegan(words, facts.batch_host, time=time.time(), requeues=requeues)
        new = [*_missing_end(past, facts, requeues), began]
        for entry in new:
            history_folder.write(folder, entry)
    except OSError as error:
        raise LaunchError(
            f"cannot keep the job's history in {folder}: {error.strerror}; "
            "give --history-dir a folder that all nodes can write to"
        ) from None
    return [*past, *new]


def _is_of_an_earlier_job(past: list[AnyEntry], facts: JobFacts) -> bool:
    return past[-1].requeues > 0 or past[0].time < facts.started - CLOCK_SKEW


def _missing_end(past: list[AnyEntry], facts: JobFacts, requeues_now: int) -> list[AnyEntry]:
    """For an allocation of which nothing was left to write one. SLURM knows when it requeued."""
    starts = [each for each in past if isinstance(each, AllocationBegan)]
    if not starts or past[-1].requeues == requeues_now or isinstance(past[-1], Requeued | JobEnded):
        return []
    host, requeues = starts[-1].batch_host, past[-1].requeues
    when = max(facts.submitted, past[-1].time + 0.001)
    lost = Requeued(
        f"by SLURM, after the head on {host} had vanished", time=when + 0.001, requeues=requeues
    )
    with contextlib.suppress(SlurmError):
        (node,) = commands.nodes([host])
        if node.is_silent or node.state is not NodeState.UP:
            bad = bad_nodes(past) | {host: "the batch host was lost"}
            return [NodesJudged(bad, time=when, requeues=requeues), lost]
    return [lost]
