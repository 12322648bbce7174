"""Chooses how the job's agents come to run: this one alone, all of them here, or through srun."""

import os
from collections.abc import Sequence
from dataclasses import replace

from safelaunch import fan_out, local_cluster, secret, settings, slurm, slurm_settings
from safelaunch.handover import Handover
from safelaunch.options import Options
from safelaunch.rendezvous import Size, names_no_place, plan_rendezvous
from safelaunch_agent.runtime.agent import run_agent
from safelaunch_agent.runtime.spec import Launcher


def start(
    options: Options, arguments: Sequence[str], legacy: bool, handover: Handover | None
) -> int:
    given_secret = handover.secret if handover else secret.take(options.secret_file)
    allocation = slurm.Allocation.from_environment(os.environ)
    step = slurm.Step.from_environment(os.environ)
    all_nodes = len(step.hosts) if step else allocation.nodes if allocation else 1
    size = Size.parse(options.nnodes, all_nodes)
    command = settings.command(options, legacy)
    timeouts = settings.timeouts(options, under_slurm=allocation is not None)
    slurm_job = slurm_settings.job(options, allocation, is_head=not options.node_rank)
    if options.local_cluster:
        settings.check_program(command)
        return local_cluster.run(
            options, size, command, timeouts, slurm_job, given_secret or secret.invent()
        )

    wants_nodes = size.most > 1 or options.nnodes == "auto"  # salloc's shell is on none of them
    if allocation and not step and not handover and wants_nodes and names_no_place(options):
        settings.check_program(command)
        return fan_out.run(
            allocation, size, options, timeouts, arguments, legacy, given_secret or secret.invent()
        )

    rendezvous = plan_rendezvous(options, size, step)
    # In a step the others are sure to come, and would wait for a node that left before joining.
    if not (step and size.most > 1):
        settings.check_program(command)
    spec = replace(
        settings.job_spec(options, command, rendezvous, timeouts),
        slurm_job=slurm_job,
        secret=given_secret,
    )
    if allocation:
        slurm_settings.warn_of_waste(options, step, size.most, spec.ranks)
    if handover:
        address = os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "")
        launcher = (
            Launcher(address, handover.port, handover.token, handover.log_file)
            if rendezvous.is_head
            else None
        )
        spec = replace(spec, launcher=launcher, shares_console=True)
    return run_agent(spec)
