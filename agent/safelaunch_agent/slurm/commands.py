"""Every question and request to SLURM's controller. Each call blocks."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Collection, Sequence

from safelaunch_agent.model import hostlist
from safelaunch_agent.model.slurm_states import NodesWanted
from safelaunch_agent.slurm import answers
from safelaunch_agent.slurm.answers import Needs, NoAnswer, NoSuchNodes, SlurmError

COMMAND_TIMEOUT = 30.0
# Without --local, each call first asks about federations; without --all, hidden partitions hide us.
SHOW = ("scontrol", "--local", "--all", "show")
# The user's defaults could change the form of an answer, or the cluster that gives it.
USERS_DEFAULTS = ("SCONTROL_", "SCANCEL_", "SBATCH_", "SLURM_CLUSTERS", "SLURM_JSON", "SLURM_YAML")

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
    return answers.asks_for_no_kill(_batch_script(job_id))


def partitions(shown: answers.ShownJob) -> str:
    return shown.partitions(_batch_script(shown.plain_id), os.environ.get("SBATCH_PARTITION", ""))


def _batch_script(job_id: str) -> str:
    return run("scontrol", "write", "batch_script", job_id, "-")


def can_serve(partitions: str, needs: Needs, old: NodesWanted, new: NodesWanted) -> bool:
    """Whether nodes that are in service could run a job like ours. Nothing is submitted.

    To count them ourselves was rejected: sites hide their nodes and partitions, and only SLURM
    knows all its rules. It cannot test our own job, since that would have to be pending.
    """
    sized = {
        "partition": partitions,
        "nodes": new.count,
        "ntasks": new.count * needs.tasks_per_node,
        "gpus": answers.gpus_in(_share_of_gpus(needs, old, new)),
        "nodelist": hostlist.compress(new.named),
        "exclude": hostlist.compress(new.excluded),
    }
    options = (f"--{name}={value}" for name, value in sized.items() if value)
    try:
        run("sbatch", "--test-only", *needs.options, *options, "--wrap=true")
    except NoSuchNodes:
        return False
    return True


def _share_of_gpus(needs: Needs, old: NodesWanted, new: NodesWanted) -> str:
    return re.sub(
        r"\d+(?=,|$)", lambda all_: str(int(all_[0]) * new.count // old.count), needs.gpus
    )


def requeue(job_id: str) -> None:
    _block_term()
    run("scontrol", "requeue", job_id)


def ask_for(job_id: str, needs: Needs, old: NodesWanted, new: NodesWanted) -> None:
    """It works only while the job is pending, so just after a requeue."""
    _block_term()
    update = "scontrol", "update", f"JobId={job_id}"
    if new.count != old.count:  # first: SLURM carries out half of an update that it refuses
        tasks, gpus = new.count * needs.tasks_per_node, _share_of_gpus(needs, old, new)
        size = f"NumNodes={new.count}-{new.count}", f"NumTasks={tasks}"
        run(
            *update,
            *size,
            f"NumCPUs={tasks * needs.cpus_per_task}",
            *[f"TresPerJob={gpus}"] * bool(gpus),
        )
    named = [f"ReqNodeList={','.join(new.named)}"] * (new.named != old.named)
    run(*update, *named, f"ExcNodeList={','.join(new.excluded)}")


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
