"""Every question and request to SLURM's controller. Each call blocks."""

import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Collection, Sequence

from safelaunch_agent.model import hostlist
from safelaunch_agent.slurm import answers
from safelaunch_agent.slurm.answers import NoAnswer, SlurmError

COMMAND_TIMEOUT = 30.0
# Without --local, each call first asks about federations; without --all, hidden partitions hide us.
SHOW = ("scontrol", "--local", "--all", "show")
# The user's defaults could change the form of an answer, or the cluster that gives it.
USERS_DEFAULTS = ("SCONTROL_", "SCANCEL_", "SLURM_CLUSTERS", "SLURM_JSON", "SLURM_YAML")

run_elsewhere: Callable[[Sequence[str], float], str] | None = None  # see `net.slurm_proxy`


def can_ask() -> bool:
    return bool(run_elsewhere or shutil.which("scontrol"))


def run(*command: str, timeout: float = COMMAND_TIMEOUT, may_complain: bool = False) -> str:
    if run_elsewhere:
        return run_elsewhere(command, timeout)
    ours = {key: value for key, value in os.environ.items() if not key.startswith(USERS_DEFAULTS)}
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
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{command[0]} did not answer in {timeout:g} s") from None
    except OSError as error:
        raise SlurmError(str(error)) from None
    if -done.returncode in (signal.SIGTERM, signal.SIGKILL):  # SLURM's, to all that the job runs
        raise NoAnswer(f"{command[0]} was ended by a signal")
    if done.returncode and not (may_complain and done.returncode > 0 and done.stdout):
        raise answers.error_from(command[0], done.stderr or done.stdout)
    return done.stdout


def job(job_id: str) -> answers.ShownJob:
    """Of a heterogeneous job, the first part."""
    return answers.jobs(run(*SHOW, "job", job_id))[0]


def fewest_gpus(job_id: str) -> list[int]:
    """For each part of the job. scontrol asks for the nodes too, and may not be shown them."""
    text = run(*SHOW, "--details", "job", job_id, may_complain=True)
    return [each.fewest_gpus for each in answers.jobs(text)]


def nodes(names: Collection[str]) -> list[answers.ShownNode]:
    return answers.nodes(run(*SHOW, "node", hostlist.compress(names)))


def steps(plain_id: str) -> list[answers.ShownStep]:
    """Also those that only the job's own step manager knows."""
    return answers.steps(run(*SHOW, "step", plain_id))


def release() -> tuple[int, int]:
    return answers.release(run(*SHOW, "config"))


def has_no_kill(job_id: str) -> bool:
    """As far as it shows. SLURM does not tell, so sbatch's command line goes unseen."""
    if os.environ.get("SBATCH_NO_KILL", "off") != "off":
        return True
    return answers.asks_for_no_kill(run("scontrol", "write", "batch_script", job_id, "-"))


def requeue(job_id: str) -> None:
    _block_term()
    run("scontrol", "requeue", job_id)


def excluded_nodes(job_id: str) -> list[str]:
    _block_term()
    return job(job_id).excluded_nodes


def exclude(job_id: str, names: Collection[str]) -> None:
    """It works only while the job is pending, so just after a requeue. The list is replaced."""
    _block_term()
    run("scontrol", "update", f"JobId={job_id}", f"ExcNodeList={','.join(names)}")


def _block_term() -> None:
    """A requeue brings it to all our processes. Commands inherit the calling thread's mask."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def cancel(job_id: str) -> None:
    run("scancel", job_id)


def signal_step(plain_id: str, step_name: str, number: int) -> bool:
    """Never through srun, which would kill its tasks. False if there is no such step."""
    try:
        if ours := [each.id for each in steps(plain_id) if each.name == step_name]:
            run("scancel", f"--signal={number}", *ours)
    except SlurmError:
        return False
    return bool(ours)
