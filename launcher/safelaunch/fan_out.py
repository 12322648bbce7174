"""Starts one agent on each node of a SLURM allocation, through srun."""

import os
import shutil
import signal
import subprocess
import sys
import uuid
from collections.abc import Sequence

from safelaunch import settings
from safelaunch.options import Options
from safelaunch.rendezvous import Size
from safelaunch.slurm import Allocation
from safelaunch_agent.protocol.timeouts import Timeouts
from safelaunch_agent.protocol.wording import exit_code, signal_name
from safelaunch_agent.runtime import linux
from safelaunch_agent.runtime.console import say_now
from safelaunch_agent.runtime.spec import LaunchError

COMMAND_TIMEOUT = 30.0

# srun reads these as options. They describe the tasks that the job asked for, not our agents.
TASK_VARIABLES = ("NTASKS", "NPROCS", "NTASKS_PER_NODE", "DISTRIBUTION", "PTY_PORT")


def run(
    allocation: Allocation,
    size: Size,
    options: Options,
    timeouts: Timeouts,
    python_arguments: Sequence[str],
) -> int:
    if size.least > allocation.nodes:
        raise LaunchError(
            f"--nnodes is {options.nnodes}, but the allocation has {allocation.nodes} node(s); "
            f"ask for --nodes={size.least}, or lower --nnodes"
        )
    if not shutil.which("srun"):
        raise LaunchError(
            "srun is not on PATH; start the agents with `srun safelaunch ...` instead"
        )
    nodes, name = min(size.most, allocation.nodes), f"safelaunch-{uuid.uuid4().hex[:8]}"
    survives_loss = size.least < size.most or options.max_restarts > 0
    command = [
        "srun",
        f"--job-name={name}",
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        "--overlap",
        "--kill-on-bad-exit=0",  # the agents end each other, and in order
        # Only for an agent that is frozen, and would keep srun waiting after the others have left.
        f"--wait={0 if survives_loss else round(min(timeouts.last_straggler, 3600))}",
        sys.executable,
        *python_arguments,
    ]
    dropped = {f"SLURM_{each}" for each in TASK_VARIABLES}
    environment = {key: value for key, value in os.environ.items() if key not in dropped}

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    wanted = [signal.SIGCHLD, *linux.not_ignored(settings.stop_signals(options))]
    mask, parent = signal.pthread_sigmask(signal.SIG_BLOCK, wanted), os.getpid()

    def prepare() -> None:
        linux.signal_at_parents_death(signal.SIGTERM, parent)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    # In a session of its own, so that Ctrl-C reaches the agents once, through us.
    srun = subprocess.Popen(command, env=environment, start_new_session=True, preexec_fn=prepare)
    while srun.poll() is None:
        number = signal.sigwait(wanted)
        if number != signal.SIGCHLD and not _signal_step(allocation, name, number):
            say_now(f"stopped: received {signal_name(number)} while no step was running")
            srun.terminate()
            srun.wait()
            return 128 + number
    return exit_code(srun.returncode)


def _signal_step(allocation: Allocation, name: str, number: int) -> bool:
    """Through scancel, since srun answers SIGTERM by killing its tasks."""
    steps = _ask_slurm("squeue", "--steps", "--noheader", f"--jobs={allocation.job_id}", "-o%i %j")
    for line in (steps or "").splitlines():
        step, _, step_name = line.partition(" ")
        if step_name == name:
            _ask_slurm("scancel", f"--signal={number}", step)
            return True
    return False


def _ask_slurm(*command: str) -> str | None:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=COMMAND_TIMEOUT
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
