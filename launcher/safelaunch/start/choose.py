"""Chooses how the job's agents come to run: this one alone, all of them here, or through srun."""

import shutil
from dataclasses import replace

from safelaunch.cli import dry_run, secret, slurm_settings, srun_settings
from safelaunch.cli.rendezvous import names_no_place, plan_rendezvous
from safelaunch.start import local_cluster, through_srun, with_recovery
from safelaunch.start.handover import Handover
from safelaunch.start.request import Request
from safelaunch_agent.daemon.agent import run_agent
from safelaunch_agent.model.job_spec import JobSpec, Launcher
from safelaunch_agent.net import slurm_proxy
from safelaunch_agent.slurm.step import launch_node_address


def start(request: Request) -> int:
    options, allocation, handover = request.options, request.allocation, request.handover
    if handover and handover.recovery:
        return with_recovery.run_node(request, handover)
    if options.recover and allocation:
        return with_recovery.run_head(request, allocation)
    if options.local_cluster:
        return _start_local_cluster(request)
    if allocation and _needs_srun(request):
        return through_srun.run(request, allocation)
    return _start_agent(request)


def _needs_srun(request: Request) -> bool:
    options = request.options
    if request.step or request.handover or not names_no_place(options):
        return False
    wants_nodes = request.size.most > 1 or options.nnodes == "auto"  # salloc's shell is on none
    return wants_nodes or bool(srun_settings.shaping_option(options))


def _start_local_cluster(request: Request) -> int:
    spec = request.spec(local_cluster.plan(request.options, request.size))
    if request.options.dry_run:
        return request.show(spec, f"{request.size.most} agent(s) run on this machine")
    return local_cluster.run(
        replace(spec, secret=spec.secret or secret.invent(), shares_console=True)
    )


def _start_agent(request: Request) -> int:
    options, size, step = request.options, request.size, request.step
    spec = request.spec(plan_rendezvous(options, size, step))
    if options.dry_run:
        return request.show(spec, dry_run.describe_meeting(spec), starts_agents=False)
    if request.allocation:
        slurm_settings.warn_of_step(options, step, size.most)
        spec = slurm_settings.with_holding(spec, request.allocation, step)
    if request.allocation and not (step or request.handover):
        spec = slurm_settings.without_step(spec, request.allocation)
    return run_agent(_link_to_launcher(spec, request.handover) if request.handover else spec)


def _link_to_launcher(spec: JobSpec, handover: Handover) -> JobSpec:
    if not spec.rendezvous.is_head:
        return replace(spec, shares_console=True)
    address = launch_node_address()
    if handover.proxy_port and not shutil.which("scontrol"):
        slurm_proxy.use((address, handover.proxy_port), handover.secret)
    launcher = Launcher(address, handover.port, handover.token, handover.log_file)
    return replace(spec, launcher=launcher, shares_console=True)
