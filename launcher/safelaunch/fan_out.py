"""Starts one agent on each node of a SLURM allocation, through srun."""

import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from safelaunch import settings
from safelaunch.handover import VARIABLE, Handover
from safelaunch.head_link import HeadLink
from safelaunch.options import Options
from safelaunch.rendezvous import Size
from safelaunch.slurm import Allocation
from safelaunch_agent.protocol.timeouts import Timeouts
from safelaunch_agent.protocol.wording import exit_code, signal_name
from safelaunch_agent.runtime import linux, slurm_commands
from safelaunch_agent.runtime.console import say_now
from safelaunch_agent.runtime.spec import FORWARDED_SIGNALS, LaunchError

# srun reads these as options. They describe the tasks that the job asked for, and would confine an
# agent to one task's share of its node.
TASK_VARIABLES = (
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_DISTRIBUTION",
    "SLURM_PTY_PORT",
    "SLURM_EXACT",
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_CPU_BIND",
    "SLURM_GPU_BIND",
    "SLURM_MEM_BIND",
    "SLURM_TRES_BIND",
)
READ_BY_SCRIPTS = ("SLURM_CPUS_PER_TASK",)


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
    survives_loss = size.least < size.most or options.max_restarts > 0
    # Only for an agent that is frozen, and would keep srun waiting after the others have left.
    wait = 0 if survives_loss else round(min(timeouts.last_straggler, 3600))
    return Srun(_srun_command(allocation, size.most, name, wait, legacy), allocation.job_id, name)


def run(planned: Srun, options: Options, arguments: Sequence[str], secret: bytes) -> int:
    stop_signals = settings.stop_signals(options)
    link = HeadLink(linux.not_ignored([*stop_signals, *FORWARDED_SIGNALS]))
    restored = {key: os.environ[key] for key in READ_BY_SCRIPTS if key in os.environ}
    handover = Handover(
        [os.fsencode(each) for each in arguments],
        link.port,
        link.token,
        secret,
        restored,
        _log_file(),
    )
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(TASK_VARIABLES)
    }
    environment[VARIABLE] = msgspec.json.encode(handover).decode()
    parent = os.getpid()

    # In a session of its own, so that Ctrl-C reaches the agents once, through us.
    srun = subprocess.Popen(
        planned.command,
        env=environment,
        start_new_session=True,
        preexec_fn=lambda: linux.signal_at_parents_death(signal.SIGTERM, parent),
    )
    for number in link.signals_until_exit_of(srun):
        passed_on = link.pass_on(number) or _signal_step(planned, number)
        if not passed_on and number in stop_signals:
            say_now(f"stopped: received {signal_name(number)} while no step was running")
            srun.terminate()
            srun.wait()
            return 128 + number
    # srun gives the highest code of all, which may be that of a node that the job did without.
    return exit_code(srun.returncode) if link.exit_code is None else link.exit_code


def _log_file() -> bytes | None:
    return os.readlink(b"/proc/self/fd/2") if os.path.isfile("/proc/self/fd/2") else None


def _srun_command(
    allocation: Allocation, most: int, name: str, wait: int, legacy: bool
) -> list[str]:
    parts, gpus = [], _gpus_per_node(allocation)
    for group, available in enumerate(allocation.groups):
        if nodes := min(available, most):
            most -= nodes
            parts += [
                ":",
                *[f"--het-group={group}"] * (len(allocation.groups) > 1),
                f"--job-name={name}",
                f"--nodes={nodes}",
                f"--ntasks={nodes}",
                "--ntasks-per-node=1",
                *[f"--gpus-per-node={count}" for count in gpus[group : group + 1] if count],
                "--export=ALL",
                "--overlap",
                "--kill-on-bad-exit=0",  # the agents end each other, and in order
                f"--wait={wait}",
                sys.executable,
                "-m",
                "safelaunch.launch" if legacy else "safelaunch",
            ]
    return ["srun", *parts[1:]]


def _gpus_per_node(allocation: Allocation) -> list[int]:
    """For each group, the fewest on any node. Unasked, a step gets only its tasks' share."""
    per_task_or_job = re.compile(r"SLURM_(GPUS|GPUS_PER_TASK|TRES_PER_TASK)(_HET_GROUP_\d+)?")
    if not any(map(per_task_or_job.fullmatch, os.environ)):
        return []
    try:
        details = slurm_commands.run("scontrol", "--details", "show", "job", allocation.job_id)
    except slurm_commands.SlurmError:
        return []
    return [
        min(map(_count_gpus, re.findall(r"CPU_IDs=.* GRES=(.*)", group)), default=0)
        for group in re.split(r"(?m)^JobId=", details)[1:]
    ]


def _count_gpus(gres: str) -> int:
    return sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)\(", gres)))


def _signal_step(planned: Srun, number: int) -> bool:
    """For when the head cannot be reached. Never through srun, which would kill its tasks."""
    try:
        steps = slurm_commands.run(
            "squeue", "--steps", "--noheader", f"--jobs={planned.job_id}", "-o%i %j"
        )
        ours = [
            line.split()[0] for line in steps.splitlines() if line.endswith(f" {planned.step_name}")
        ]
        if ours:
            slurm_commands.run("scancel", f"--signal={number}", *ours)
    except slurm_commands.SlurmError:
        return False
    return bool(ours)
