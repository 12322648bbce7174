"""`--recover`: the batch script's `safelaunch` becomes the head, and has srun start the agents.

A head among the agents was rejected. It can be lost with its node, and the batch script would
then have to start another and hand it all that the first one knew. The batch host's loss ends
the allocation anyway, so a head that lives there adds no way to fail.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from safelaunch.cli import recovery_settings
from safelaunch.cli.options import Options
from safelaunch.cli.rendezvous import Size
from safelaunch.start import handover, through_srun
from safelaunch.start.handover import Handover
from safelaunch_agent.daemon.agent import run_agent
from safelaunch_agent.model.job_spec import JobSpec, Recovery, Rendezvous, StepCommand
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.model.wording import counted
from safelaunch_agent.net import ip
from safelaunch_agent.output.console import say_now
from safelaunch_agent.slurm.allocation import Allocation
from safelaunch_agent.slurm.commands import JobFacts
from safelaunch_agent.slurm.step import launch_node_address


@dataclass(frozen=True)
class Plan:
    facts: JobFacts
    recovery: Recovery
    srun: through_srun.Srun
    rendezvous: Rendezvous

    def describe_nodes(self) -> str:
        most = self.rendezvous.max_nodes
        spares = counted(len(self.recovery.nodes) - most, "spare")
        return f"--recover keeps {counted(most, 'node')} going, with {spares}"

    def describe(self) -> str:
        return (
            f"{self.describe_nodes()}; the head runs here, and starts the agents with:\n"
            f"  {shlex.join(self.srun.command)}\n"
            f"the history is kept in {self.recovery.history_folder}"
        )


def plan(
    allocation: Allocation, size: Size, options: Options, timeouts: Timeouts, legacy: bool
) -> Plan:
    facts = recovery_settings.ask_slurm(allocation)
    recovery = recovery_settings.plan(options, allocation, facts)
    nodes = len(recovery.nodes)  # fewer than SLURM's variables say, if one has failed since
    srun = through_srun.plan(replace(allocation, groups=(nodes,)), size, options, timeouts, legacy)
    recovery_settings.warn_of_gaps(allocation, facts)
    return Plan(facts, recovery, srun, _rendezvous(options, size, nodes, srun.step_name))


def without_ranks(options: Options) -> Options:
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


def run_head(planned: Plan, spec: JobSpec, options: Options, arguments: Sequence[str]) -> int:
    assert spec.secret
    recovery = replace(planned.recovery, log_file=handover.log_file())
    past = recovery_settings.open_history(recovery, options, planned.facts)
    listener = ip.listen(0)
    for_agents = replace(recovery, nodes=())  # too long for a variable; their step lists them
    variables = handover.environment(
        arguments, ip.port_of(listener), planned.srun.step_name, spec.secret, for_agents
    )
    say_now(planned.describe_nodes())
    return run_agent(
        replace(
            spec,
            rendezvous=replace(spec.rendezvous, listener_fd=listener.detach()),
            recovery=replace(
                recovery, step=StepCommand(planned.srun.command, variables), past=past
            ),
        )
    )


def agents_rendezvous(options: Options, size: Size, handed: Handover, nodes: int) -> Rendezvous:
    heads = _rendezvous(options, size, nodes, handed.token)
    return replace(heads, host=launch_node_address(), ports=(handed.port,), is_head=False)


def _rendezvous(options: Options, size: Size, nodes: int, name: str) -> Rendezvous:
    """The step's `name` keeps the agents of any other step out."""
    return Rendezvous(
        size.least,
        min(size.most, nodes),
        job_id=name,
        run_id=options.rdzv_id or name,
        is_head=True,
        agents=nodes,
        head_has_ranks=False,
    )
