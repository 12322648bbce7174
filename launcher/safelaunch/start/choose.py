"""Chooses how the job's agents come to run: this one alone, all of them here, or through srun."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace

from safelaunch.cli import dry_run, parser, recovery_settings, secret, settings, slurm_settings
from safelaunch.cli.options import Options
from safelaunch.cli.rendezvous import Size, names_no_place, plan_rendezvous
from safelaunch.start import local_cluster, through_srun, with_recovery
from safelaunch.start.handover import Handover
from safelaunch_agent.daemon.agent import run_agent
from safelaunch_agent.model.job_spec import JobSpec, Launcher, Rendezvous
from safelaunch_agent.slurm.allocation import Allocation
from safelaunch_agent.slurm.step import Step, launch_node_address


def start(
    options: Options, arguments: Sequence[str], legacy: bool, handover: Handover | None
) -> int:
    given_secret = handover.secret if handover else secret.take(options.secret_file)
    allocation = Allocation.from_environment(os.environ)
    step = Step.from_environment(os.environ)
    if options.recover and not handover:
        recovery_settings.check(options, allocation, step)
    size = Size.parse(
        options.nnodes, len(step.hosts) if step else allocation.nodes if allocation else 1
    )
    command = settings.command(options, legacy)
    timeouts = settings.timeouts(options, under_slurm=allocation is not None)
    slurm_job = slurm_settings.job(options, allocation, is_head=not options.node_rank)
    # A node that left before joining would keep the others waiting, so these report it from within.
    if not ((step and (size.most > 1 or options.recover)) or options.preflight or options.check):
        settings.check_program(command)

    def spec_for(rendezvous: Rendezvous, options: Options = options) -> JobSpec:
        spec = settings.job_spec(options, command, rendezvous, timeouts)
        return replace(spec, slurm_job=slurm_job, secret=given_secret)

    def show(spec: JobSpec, how: str) -> int:
        print(
            dry_run.describe(options, parser.sources(arguments, legacy, options.recover), spec, how)
        )
        return 0

    if handover and handover.recovery and allocation and step:
        spec = spec_for(with_recovery.agents_rendezvous(options, size, handover, step.tasks))
        slurm_settings.warn_of_waste(options, allocation, step, step.tasks, spec.ranks)
        recovery = replace(handover.recovery, nodes=step.hosts, own_node=allocation.own_node)
        return run_agent(replace(spec, recovery=recovery, shares_console=True))

    if options.recover and allocation:
        planned = with_recovery.plan(allocation, size, options, timeouts, legacy)
        if options.dry_run:
            return show(spec_for(planned.rendezvous), planned.describe())
        spec = spec_for(planned.rendezvous, with_recovery.without_ranks(options))
        spec = replace(spec, secret=given_secret or secret.invent())
        return with_recovery.run_head(planned, spec, options, arguments)

    if options.local_cluster:
        spec = spec_for(local_cluster.plan(options, size))
        if options.dry_run:
            return show(spec, f"{size.most} agent(s) run on this machine")
        return local_cluster.run(
            replace(spec, secret=spec.secret or secret.invent(), shares_console=True)
        )

    wants_nodes = size.most > 1 or options.nnodes == "auto"  # salloc's shell is on none of them
    if allocation and not step and not handover and wants_nodes and names_no_place(options):
        srun = through_srun.plan(allocation, size, options, timeouts, legacy)
        if options.dry_run:
            spec = spec_for(Rendezvous(size.least, size.most, options.rdzv_id, options.rdzv_id))
            return show(spec, f"the agents are started with:\n  {shlex.join(srun.command)}")
        return through_srun.run(srun, options, arguments, given_secret or secret.invent())

    spec = spec_for(plan_rendezvous(options, size, step))
    if options.dry_run:
        return show(spec, dry_run.describe_meeting(spec))
    if allocation:
        slurm_settings.warn_of_waste(options, allocation, step, size.most, spec.ranks)
    if handover:
        address = launch_node_address()
        launcher = Launcher(address, handover.port, handover.token, handover.log_file)
        spec = replace(
            spec, launcher=launcher if spec.rendezvous.is_head else None, shares_console=True
        )
    return run_agent(spec)
