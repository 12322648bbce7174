"""`--recover`: the batch script's `safelaunch` becomes the head, and has srun start the agents.

A head among the agents was rejected. It can be lost with its node, and the batch script would
then have to start another and hand it all that the first one knew. The batch host's loss ends
the allocation anyway, so a head that lives there adds no way to fail.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import msgspec

from safelaunch.cli import recovery_settings, slurm_settings
from safelaunch.cli.options import Options
from safelaunch.cli.rendezvous import Size
from safelaunch.start import srun_plan
from safelaunch.start.handover import Handover
from safelaunch.start.request import Request
from safelaunch_agent.daemon.agent import run_agent
from safelaunch_agent.model.job_history import AnyEntry, allocations_that_saved
from safelaunch_agent.model.job_spec import Rendezvous, StepCommand
from safelaunch_agent.model.wording import counted
from safelaunch_agent.net import ip
from safelaunch_agent.output.console import say_now
from safelaunch_agent.slurm.allocation import Allocation
from safelaunch_agent.slurm.step import launch_node_address
from safelaunch_agent.system.tasks import in_thread, reminding


def run_head(request: Request, allocation: Allocation) -> int:
    options, facts = request.options, recovery_settings.ask_slurm(allocation)
    job = request.slurm_job
    assert job
    recovery = recovery_settings.plan(options, allocation, job, facts)
    nodes = len(recovery.nodes)
    srun = srun_plan.plan(request, replace(allocation, groups=(nodes,)))
    recovery_settings.warn_of_gaps(allocation, facts)
    rendezvous = _rendezvous(options, request.size, nodes, srun.step_name)
    most = rendezvous.max_nodes
    aim = f"--recover keeps {counted(most, 'node')} going, with {counted(nodes - most, 'spare')}"
    if options.nnodes is None and nodes > 1:
        aim += "; --nnodes says how many are to train"
    if options.dry_run:
        return request.show(
            request.spec(rendezvous, srun.options),
            f"{aim}; the head runs here, and starts the agents with:\n  {srun.describe()}\n"
            f"the history is kept in {recovery.history_folder}",
        )

    spec = request.spec(rendezvous, _without_ranks(options))
    recovery = replace(recovery, log_file=srun.handover.log_file)
    opening = partial(recovery_settings.open_history, recovery, options, facts, allocation.requeues)
    past = asyncio.run(_wait_for_history(opening, recovery.history_folder))
    job = job.sparing(allocations_that_saved(past))
    # It may not save, and must not leave a draining node for a requeue that is then refused.
    recovery = replace(recovery, no_requeue=recovery.no_requeue or job.over_limit(has_saved=False))
    listener = ip.listen(0)
    handed = msgspec.structs.replace(
        srun.handover,
        port=ip.port_of(listener),
        token=srun.step_name,
        recovery=replace(recovery, nodes=()),  # too long for a variable; their step lists them
    )
    step = StepCommand(srun.command, srun.environment(handed))
    say_now(aim)
    return run_agent(
        replace(
            spec,
            slurm_job=job,
            secret=handed.secret,
            rendezvous=replace(rendezvous, listener_fd=listener.detach()),
            recovery=replace(recovery, step=step, past=past),
        )
    )


def run_node(request: Request, handed: Handover) -> int:
    options, allocation, step = request.options, request.allocation, request.step
    assert handed.recovery and allocation and step
    heads = _rendezvous(options, request.size, step.tasks, handed.token)
    own = replace(heads, host=launch_node_address(), ports=(handed.port,), is_head=False)
    spec = slurm_settings.with_holding(request.spec(own), allocation, step)
    slurm_settings.warn_of_step(options, step, step.tasks)
    recovery = replace(handed.recovery, nodes=step.hosts, own_node=allocation.own_node)
    return run_agent(replace(spec, recovery=recovery, shares_console=True))


async def _wait_for_history(opening: Callable[[], list[AnyEntry]], folder: str) -> list[AnyEntry]:
    with reminding(say_now, f"waiting for the history in {folder}"):
        return await in_thread(opening)


def _without_ranks(options: Options) -> Options:
    """For the head, whose own node may have a broken GPU, or none."""
    return replace(
        options,
        nproc_per_node="1",
        virtual_local_rank=False,
        numa_binding=None,
        redirects="0",
        tee="0",
        local_ranks_filter="",
    )


def _rendezvous(options: Options, size: Size, nodes: int, name: str) -> Rendezvous:
    """The step's `name` keeps the agents of any other step out."""
    return Rendezvous(
        size.least,
        min(size.most, nodes),
        job_id=name,
        run_id=options.rdzv_id or name,
        is_head=True,
        agents=nodes,
        head_runs_alone=True,
    )
