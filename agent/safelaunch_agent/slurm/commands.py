"""Every question and request to SLURM's controller. Each call blocks."""

import math
import os
import re
import subprocess

from safelaunch_agent.slurm import hostlist

COMMAND_TIMEOUT = 30.0


class SlurmError(Exception):
    pass


def run(*command: str, timeout: float = COMMAND_TIMEOUT) -> str:
    # The user's defaults for these commands could hide a job, or change what it looks like.
    ours = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("SQUEUE_", "SCANCEL_"))
    }
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=timeout,
            env=ours | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(str(error)) from None
    if done.returncode:
        raise SlurmError(done.stderr.strip().rpartition("\n")[2] or f"{command[0]} failed")
    return done.stdout


def _field(job: str, code: str) -> str:
    return next(iter(run("squeue", "--noheader", f"--jobs={job}", f"--format={code}").split()), "")


def is_running(job: str) -> bool:
    return _field(job, "%T") == "RUNNING"


def seconds_left(job: str) -> float:
    """The controller does the subtraction, so our own wall clock may be wrong."""
    text = _field(job, "%L")
    if text in ("UNLIMITED", "NOT_SET"):
        return math.inf
    if text == "INVALID":  # past the limit
        return 0.0
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)):
        raise SlurmError(f"squeue gives the time left as {text!r}")
    return sum(
        int(part or 0) * unit
        for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True)
    )


def preemption_grace(job: str) -> float | None:
    """The `GraceTime` that the job has been given, if it is being preempted and still runs."""
    fields = run("squeue", "--noheader", f"--jobs={job}", "--Format=State,PreemptTime,EndTime")
    match = re.match(r"RUNNING\s+(\d+)\s+(\d+)", fields)
    return max(int(match[2]) - int(match[1]), 0) if match else None


def requeue(job: str) -> None:
    run("scontrol", "requeue", job)


def running_steps(job: str) -> tuple[str | None, list[str]]:
    """The job's plain id if it runs, and the first node of each of its steps."""
    plain_id = run("squeue", "--noheader", f"--jobs={job}", "--states=R", "-o%A").split()
    steps = run("squeue", "--steps", "--noheader", f"--jobs={job}", "-o%N").split()
    nodes = dict.fromkeys(hostlist.expand(each)[0] for each in steps if plain_id)
    return next(iter(plain_id), None), list(nodes)


def signal_step(job: str, step_name: str, number: int) -> bool:
    """Never through srun, which would kill its tasks. False if there is no such step."""
    try:
        steps = run("squeue", "--steps", "--noheader", f"--jobs={job}", "-o%i %j")
        ours = [line.split()[0] for line in steps.splitlines() if line.endswith(f" {step_name}")]
        if ours:
            run("scancel", f"--signal={number}", *ours)
    except SlurmError:
        return False
    return bool(ours)


def address_of(node: str) -> str | None:
    """SLURM's name for a node need not be known to DNS."""
    try:
        found = re.search(r"NodeAddr=(\S+)", run("scontrol", "show", "node", node))
    except SlurmError:
        return None
    return found[1] if found else None
