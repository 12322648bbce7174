"""Every question and request to SLURM's controller. Each call blocks."""

import math
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from safelaunch_agent.model import hostlist

COMMAND_TIMEOUT = 30.0

run_elsewhere: Callable[[Sequence[str], float], str] | None = None  # see `proxy`


class SlurmError(Exception):
    pass


def can_run(name: str) -> bool:
    return bool(run_elsewhere or shutil.which(name))


def run(*command: str, timeout: float = COMMAND_TIMEOUT) -> str:
    if run_elsewhere:
        return run_elsewhere(command, timeout)
    # The user's defaults for these commands could hide a job, or change what it looks like.
    ours = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("SQUEUE_", "SCANCEL_", "SINFO_"))
    }
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            errors="replace",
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
    return _plain_state(_field(job, "%T")) == "RUNNING"


def _plain_state(state: str) -> str:
    """These hide RUNNING for a moment: SIGNALING at a preemption, RESIZING at a node's loss."""
    return "RUNNING" if state in ("SIGNALING", "RESIZING") else state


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
    match = re.match(r"(\w+)\s+(\d+)\s+(\d+)", fields)
    runs = match and _plain_state(match[1]) == "RUNNING"
    return max(int(match[3]) - int(match[2]), 0) if match and runs else None


@dataclass(frozen=True)
class JobFacts:
    state: str
    requeues: int
    may_requeue: bool
    batch_host: str  # empty under salloc
    nodes: list[str]  # while it is completing, only those that still are
    wait_status: int  # of the batch script, once that has ended
    submitted: float  # or requeued
    started: float


def job_facts(job: str) -> JobFacts:
    names = "State RestartCnt Requeue BatchFlag BatchHost NodeList exit_code"
    wanted = ",".join(f"{name}:0|" for name in [*names.split(), "SubmitTime", "StartTime"])
    text = run("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={wanted}")
    try:
        state, count, requeue, batch, host, nodes, status, *times = text.split("|")
        return JobFacts(
            _plain_state(state),
            int(count),
            requeue == batch == "1",
            host if batch == "1" else "",
            hostlist.expand(nodes),
            int(status),
            *(float(each) if each.isdecimal() else 0.0 for each in times[:2]),
        )
    except (ValueError, TypeError):
        raise SlurmError(f"squeue describes the job as {text.strip()!r}") from None


def node_states(nodes: Collection[str]) -> dict[str, tuple[str, str]]:
    """Of those that are out of service or do not answer: the state, and the reason for it."""
    wanted = "--states=down,drain,fail,no_respond"
    text = run("sinfo", "--all", "--noheader", "--Node", wanted, "--format=%N|%T|%E")
    rows = (line.split("|", 2) for line in text.splitlines() if line.count("|") >= 2)
    return {name: (state, reason) for name, state, reason in rows if name in nodes}


def has_no_kill(job: str) -> bool:
    """As far as it shows. SLURM does not tell, so sbatch's command line goes unseen."""
    if os.environ.get("SBATCH_NO_KILL", "off") != "off":
        return True
    script = run("scontrol", "write", "batch_script", job, "-")
    heading = re.match(r"(?:[ \t]*(?:#.*)?\r?\n)*", script)  # sbatch reads no further
    option = r"(?m)^#SBATCH(?:[^#\n]*)\s(-k|--no-k(i(ll?)?)?)(\s|$)"
    return bool(heading and re.search(option, heading[0]))


def requeue(job: str) -> None:
    _block_term()
    run("scontrol", "requeue", job)


def exclude(job: str, nodes: Collection[str]) -> None:
    """It works only while the job is pending, so just after a requeue. The list is replaced."""
    _block_term()
    earlier = hostlist.expand(_field(job, "%x").replace("(null)", ""))
    merged = ",".join(dict.fromkeys([*earlier, *nodes]))
    run("scontrol", "update", f"JobId={job}", f"ExcNodeList={merged}")


def _block_term() -> None:
    """A requeue brings it to all our processes. Commands inherit the calling thread's mask."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def cancel(job: str) -> None:
    run("scancel", job)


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
