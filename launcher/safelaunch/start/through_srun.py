"""Starts one agent on each node of a SLURM allocation, through srun."""

import os
import secrets
import shutil
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch.cli import settings
from safelaunch.cli.options import Options
from safelaunch.cli.rendezvous import Size
from safelaunch.start import handover
from safelaunch.start.head_link import HeadLink
from safelaunch_agent.model.job_spec import FORWARDED_SIGNALS
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.model.wording import exit_code, signal_name
from safelaunch_agent.output.console import say_now
from safelaunch_agent.slurm import commands, srun
from safelaunch_agent.slurm.allocation import Allocation
from safelaunch_agent.system import helpers, linux


@dataclass(frozen=True)
class Srun:
    command: list[str]
    job_id: str
    step_name: str


def plan(
    allocation: Allocation, size: Size, options: Options, timeouts: Timeouts, legacy: bool
) -> Srun:
    if size.least > allocation.nodes:
        raise LaunchError(
            f"--nnodes is {options.nnodes}, but the allocation has {allocation.nodes} node(s); "
            f"ask for --nodes={size.least}, or lower --nnodes"
        )
    if not shutil.which("srun"):
        raise LaunchError(
            "srun is not on PATH; start the agents with `srun safelaunch ...` instead"
        )
    name = f"safelaunch-{secrets.token_hex(4)}"
    survives_loss = size.least < size.most or options.max_restarts > 0 or options.recover
    # Only for an agent that is frozen, and would keep srun waiting after the others have left.
    wait = 0 if survives_loss else round(min(timeouts.last_straggler, 3600))
    program = helpers.python_command("safelaunch.launch" if legacy else "safelaunch.main")
    most = allocation.nodes if options.recover else size.most
    command = srun.one_task_per_node(allocation, most, name, wait, program, options.recover)
    return Srun(command, allocation.job_id, name)


def run(planned: Srun, options: Options, arguments: Sequence[str], secret: bytes) -> int:
    stop_signals = settings.stop_signals(options)
    link = HeadLink(linux.not_ignored([*stop_signals, *FORWARDED_SIGNALS]))
    environment = handover.environment(arguments, link.port, link.token, secret)
    parent = os.getpid()

    # In a session of its own, so that Ctrl-C reaches the agents once, through us.
    process = subprocess.Popen(
        planned.command,
        env=environment,
        start_new_session=True,
        preexec_fn=lambda: linux.signal_at_parents_death(signal.SIGTERM, parent),
    )
    for number in link.signals_until_exit_of(process):
        passed_on = link.pass_on(number) or commands.signal_step(
            planned.job_id, planned.step_name, number
        )
        if not passed_on and number in stop_signals:
            say_now(f"stopped: received {signal_name(number)} while no step was running")
            process.terminate()
            process.wait()
            return 128 + number
    # srun gives the highest code of all, which may be that of a node that the job did without.
    return exit_code(process.returncode) if link.exit_code is None else link.exit_code
