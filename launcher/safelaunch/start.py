"""Chooses how the job's agents come to run: this one alone, all of them here, or through srun."""

import os
from collections.abc import Sequence

from safelaunch import fan_out, local_cluster, settings, slurm
from safelaunch.options import Options
from safelaunch.rendezvous import Size, names_no_place, plan_rendezvous
from safelaunch_agent.runtime.agent import run_agent


def start(options: Options, arguments: Sequence[str], legacy: bool) -> int:
    size = Size.parse(options.nnodes)
    command = settings.command(options, legacy)
    timeouts = settings.timeouts(options)
    if options.local_cluster:
        settings.check_program(command)
        return local_cluster.run(options, size, command, timeouts)

    allocation = slurm.Allocation.from_environment(os.environ)
    step = slurm.Step.from_environment(os.environ)
    if allocation and not step and size.most > 1 and names_no_place(options):
        settings.check_program(command)
        module = "safelaunch.launch" if legacy else "safelaunch"
        return fan_out.run(allocation, size, options, timeouts, ["-m", module, *arguments])

    rendezvous = plan_rendezvous(options, size, step)
    # In a step the others are sure to come, and would wait for a node that left before joining.
    if not (step and size.most > 1):
        settings.check_program(command)
    return run_agent(settings.job_spec(options, command, rendezvous, timeouts))
