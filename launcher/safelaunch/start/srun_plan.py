"""The step in which the agents are to run: srun's command line, and what they are told."""

import os
import secrets
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from safelaunch.cli import secret, srun_settings
from safelaunch.cli.options import Options
from safelaunch.start import handover
from safelaunch.start.handover import Handover
from safelaunch.start.request import Request
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.output.console import say_now
from safelaunch_agent.slurm import srun, tasks
from safelaunch_agent.slurm.allocation import Allocation
from safelaunch_agent.system import helpers

# A container's own safelaunch comes first: our Python may be visible in it too, through the home
# folder, but its torch is not the one that is meant.
FIND_AGENT = f"""
fail() {{ echo "safelaunch: error: $*" >&2; exit 2; }}
[ -n "${handover.VARIABLE}" ] ||
  fail "the agent has lost its environment; drop what clears it, such as --cleanenv or --export"
command -v safelaunch >/dev/null && exec safelaunch
[ -x "$1" ] || fail "safelaunch is not on the agent's PATH; install it in the container"
exec "$@"
"""


@dataclass(frozen=True)
class Srun:
    command: list[str]
    step_name: str
    handover: Handover  # but for the way back to us
    options: Options  # with the first node's count of ranks, under --per-task

    def environment(self, handed: Handover) -> dict[str, str]:
        return srun.environment(self.options.per_task) | handed.as_variable()

    def describe(self) -> str:
        """Without our shell code, which would fill the screen."""
        names = {FIND_AGENT: "<find safelaunch>", tasks.FIRST_TASK_ONLY[2]: "<first task only>"}
        return shlex.join(names.get(word, word) for word in self.command)


def plan(request: Request, allocation: Allocation) -> Srun:
    options, size = request.options, request.size
    if size.least > allocation.nodes:
        raise LaunchError(
            f"--nnodes is {options.nnodes or size.least}, "
            f"but the allocation has {allocation.nodes} node(s); "
            f"ask for --nodes={size.least}, or lower --nnodes"
        )
    if not shutil.which("srun"):
        raise LaunchError(
            "srun is not on PATH; start the agents with `srun safelaunch ...` instead"
        )
    survives_loss = size.least < size.most or options.max_restarts > 0 or options.recover
    # Only for an agent that is frozen, and would keep srun waiting after the others have left.
    wait = round(min(request.timeouts.last_straggler, 3600))
    step = srun.StepPlan(
        f"safelaunch-{secrets.token_hex(4)}",
        0 if survives_loss or options.per_task else wait,
        size.least < size.most or options.recover,
        options.recover,
        srun_settings.srun_options(options),
        _program(options),
    )
    nodes = allocation.nodes if options.recover else min(size.most, allocation.nodes)
    packed = None
    if options.per_task:
        start = "srun", f"--nodes={nodes}"
        users = srun_settings.srun_options_outside_containers(options)
        found = tasks.ask([*start, *srun.with_defaults(users)])
        packed, first = tasks.pack(found), next(iter(found.values()))
        options = replace(options, nproc_per_node=str(len(first)))
        command = [*start, *step.options, *tasks.unbinding(found)]
        command += [*tasks.FIRST_TASK_ONLY, *step.program]
    else:
        command = srun.one_task_per_node(allocation, nodes, step, say_now)
    handed = Handover(
        [os.fsencode(each) for each in request.arguments],
        request.legacy,
        request.secret or secret.invent(),
        srun.hidden_variables(),
        request.timeouts.after_term,
        handover.log_file(),
        request.outcome_file,
        packed,
    )
    return Srun(command, step.name, handed, options)


def _program(options: Options) -> Sequence[str]:
    ours = helpers.python_command("safelaunch.main")
    if not (options.srun_args or options.agent_prefix):
        return ours
    return [*srun_settings.agent_prefix(options), "/bin/sh", "-c", FIND_AGENT, "safelaunch", *ours]
