"""What the user has asked for and where, checked: all that the ways to start have in common."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from safelaunch.cli import (
    dry_run,
    parser,
    recovery_settings,
    secret,
    settings,
    slurm_settings,
    srun_settings,
    task_settings,
)
from safelaunch.cli.options import Options
from safelaunch.cli.rendezvous import Size
from safelaunch.start.handover import Handover
from safelaunch_agent.model.job_spec import Command, JobSpec, PerTask, Rendezvous, SlurmJob
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.slurm import config, tasks
from safelaunch_agent.slurm.allocation import Allocation
from safelaunch_agent.slurm.step import Step


@dataclass(frozen=True)
class Request:
    options: Options
    arguments: Sequence[str]
    legacy: bool
    handover: Handover | None
    outcome_file: str | None
    secret: bytes | None
    allocation: Allocation | None
    step: Step | None
    size: Size
    command: Command
    timeouts: Timeouts
    slurm_job: SlurmJob | None

    def spec(self, rendezvous: Rendezvous, options: Options | None = None) -> JobSpec:
        options, handed, own_tasks = options or self.options, self.handover, None
        if handed and handed.tasks and self.allocation:
            own_tasks = tasks.unpack(handed.tasks, self.allocation.own_node)
            options = replace(options, nproc_per_node=str(len(own_tasks)))
        limits_threads = not (options.per_task or self.outcome_file)
        spec = replace(
            settings.job_spec(options, self.command, rendezvous, self.timeouts, limits_threads),
            slurm_job=self.slurm_job,
            secret=self.secret,
            seals_secret=self._is_all_in_allocation(rendezvous.max_nodes),
            per_task=PerTask() if options.per_task else None,
            outcome_file=self.outcome_file if not handed or rendezvous.is_head else None,
        )
        if own_tasks and self.allocation and self.step:
            return task_settings.apply(spec, own_tasks, self.allocation.own_node, self.step)
        return spec

    def show(self, spec: JobSpec, how: str, starts_agents: bool = True) -> int:
        sources = parser.sources(self.arguments, self.legacy, self.options.recover)
        print(dry_run.describe(self.options, sources, spec, how, starts_agents))
        return 0

    def _is_all_in_allocation(self, nodes: int) -> bool:
        """A node from outside it may have another munge key, or none."""
        room = max(
            self.step.tasks if self.step else 0, self.allocation.nodes if self.allocation else 0
        )
        return 1 < nodes <= room


def read(
    options: Options,
    arguments: Sequence[str],
    legacy: bool,
    handover: Handover | None,
    outcome_file: str | None,
) -> Request:
    given_secret = handover.secret if handover else secret.take(options.secret_file)
    allocation = Allocation.from_environment(os.environ)
    step = Step.from_environment(os.environ)
    if options.per_task:
        options = replace(options, nnodes=options.nnodes or "auto")
        task_settings.exported_port()
    if not handover:
        if options.recover:
            recovery_settings.check(options, allocation, step)
        srun_settings.check(options, allocation, step)
    elif options.per_task and step:
        step = step.with_first_tasks_only()
    size = Size.parse(
        options.nnodes, len(step.hosts) if step else allocation.nodes if allocation else 1
    )

    def after_term() -> float | None:
        if handover:
            return handover.after_term
        return config.grace_after_term() if allocation else None

    command = replace(settings.command(options, legacy), has_macros=legacy or not options.per_task)
    timeouts = settings.timeouts(options, after_term)
    slurm_job = slurm_settings.job(options, allocation, not options.node_rank, bool(handover))
    # A node that left before joining would keep the others waiting, so these report it from within.
    has_peers = step and (size.most > 1 or options.recover)
    may_be_contained = not handover and (options.srun_args or options.agent_prefix)
    if not (has_peers or may_be_contained or options.preflight or options.check):
        settings.check_program(command)
    return Request(
        options,
        arguments,
        legacy,
        handover,
        handover.outcome_file if handover else outcome_file,
        given_secret,
        allocation,
        step,
        size,
        command,
        timeouts,
        slurm_job,
    )
