"""Finds the user's jobs, here or through SLURM, and puts requests to them."""

import contextlib
import functools
import os
import re
import subprocess
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import psutil
import zmq

from safelaunch_agent.model.ctl_messages import SOCKET_NAME, CtlRequest, Identity, JobAnswer, Verb
from safelaunch_agent.model.slurm_states import QueueState
from safelaunch_agent.probes import procfs
from safelaunch_agent.slurm import commands, srun
from safelaunch_agent.slurm.answers import SlurmError
from safelaunch_agent.system import helpers

IDENTIFY_TIMEOUT, ANSWER_TIMEOUT, STEP_TIMEOUT = 2.0, 15.0, 60.0
LOCAL_PAUSE, REMOTE_PAUSE = 1.0, 10.0  # a look through SLURM costs its controller a step
EXIT_NO_JOB = 3
SLURM_ID = r"\d+(_\d+)?"


class ControlError(Exception):
    exit_code = 1


class NoJob(ControlError):
    exit_code = EXIT_NO_JOB


@dataclass(frozen=True)
class LocalJob:
    socket: str
    identity: Identity

    def is_called(self, name: str) -> bool:
        by_id = len(name) >= 8 and self.identity.job.startswith(name)
        return by_id or name in self.identity.slurm_jobs

    def __str__(self) -> str:
        slurm = "".join(f", SLURM job {each}" for each in self.identity.slurm_jobs[:1])
        return f"{self.identity.job[:8]} (pid {self.identity.pid}{slurm}): {self.identity.command}"


def ask(job: str | None, verb: Verb, number: int = 0, only_here: bool = False) -> JobAnswer:
    agents = local_jobs(job)
    if len(agents) > 1:
        raise ControlError("name one of these jobs:\n" + "\n".join(f"  {each}" for each in agents))
    if agents:
        answer = _request(agents[0].socket, verb, number, ANSWER_TIMEOUT + _length(verb, number))
        if answer is None:
            if not os.path.exists(agents[0].socket):
                raise NoJob("the job has just ended")
            raise ControlError("the job's head does not answer; see the job's log")
    elif job and not only_here and re.fullmatch(SLURM_ID, job):
        answer = _ask_through_slurm(job, verb, number)
    else:
        wanted = f"job {job}" if job else "job"
        raise NoJob(f"you have no {wanted} on this machine; for one elsewhere, give its SLURM id")
    if answer.error:
        raise ControlError(answer.error)
    return answer


def _length(verb: Verb, number: int) -> float:
    return number / 1000 if verb is Verb.PROFILE else 0.0


def watch(job: str | None) -> Iterator[JobAnswer]:
    """Its status until it ends. A job that starts here meanwhile is not mistaken for it."""
    here = local_jobs(job)
    yield ask(job, Verb.STATUS)
    with contextlib.suppress(NoJob):
        while True:
            time.sleep(LOCAL_PAUSE if here else REMOTE_PAUSE)
            yield ask(here[0].identity.job if here else job, Verb.STATUS, only_here=bool(here))


def local_jobs(name: str | None = None) -> list[LocalJob]:
    """One agent for each. The kernel's list has the sockets whatever TMPDIR a job was given."""
    jobs: dict[str, LocalJob] = {}
    paths = re.findall(rf"(?m) (/.*/safelaunch-[^/]*/{SOCKET_NAME})$", procfs.read("net/unix"))
    for path in dict.fromkeys(paths):
        with contextlib.suppress(OSError):
            path = _as_seen_from_here(path)
            if os.stat(os.path.dirname(path)).st_uid == os.geteuid():
                answer = _request(path, Verb.IDENTIFY, 0, IDENTIFY_TIMEOUT)
                if answer and answer.identity:
                    known = jobs.get(answer.identity.job)
                    if not (known and known.identity.has_place):  # the head may refuse a spare
                        jobs[answer.identity.job] = LocalJob(path, answer.identity)
    return [each for each in jobs.values() if name is None or each.is_called(name)]


def _as_seen_from_here(path: str) -> str:
    """A container's folder is reached through the root of one of its processes."""
    if os.path.exists(path):
        return path
    through = next(
        filter(os.path.exists, (f"/proc/{pid}/root{path}" for pid in psutil.pids())), None
    )
    if through is None:
        return path
    return f"/proc/self/fd/{_open_folder(os.path.dirname(through))}/{SOCKET_NAME}"


@functools.cache
def _open_folder(path: str) -> int:
    """For a name that is short enough for a socket, and that outlasts the process."""
    return os.open(path, os.O_PATH | os.O_DIRECTORY)


def _request(path: str, verb: Verb, number: int, timeout: float) -> JobAnswer | None:
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.connect(f"ipc://{path}")
        socket.send(msgspec.msgpack.encode(CtlRequest(uuid.uuid4().hex, verb, number)))
        deadline = time.monotonic() + timeout
        while not socket.poll(100):
            if time.monotonic() > deadline or not os.path.exists(path):
                return None
        return msgspec.msgpack.decode(socket.recv(), type=JobAnswer)


def _ask_through_slurm(job: str, verb: Verb, number: int) -> JobAnswer:
    """By a step of our own beside the job's, so SLURM sees to it that the job is the user's."""
    try:
        found = commands.job(job)
        if found.state is not QueueState.RUNNING:
            raise NoJob(f"cannot reach job {job}: it is not running")
        plain_id = found.plain_id
        # Each step's first node, since that has its head.
        nodes = dict.fromkeys(node for each in commands.steps(plain_id) for node in each.nodes[:1])
    except SlurmError as error:
        raise NoJob(f"cannot look job {job} up in SLURM: {error}") from None
    trouble = "no step of it runs safelaunch"
    relay = (
        *helpers.python_command("safelaunch.ctl.commands"),
        "relay",
        job,
        verb.value,
        str(number),
    )
    for node in nodes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            command, variables = srun.beside_job(plain_id, node, ("--input=none", *relay))
            limit = STEP_TIMEOUT + _length(verb, number)
            done = subprocess.run(command, env=variables, capture_output=True, timeout=limit)
            with contextlib.suppress(msgspec.DecodeError):
                return msgspec.json.decode(done.stdout.strip().rpartition(b"\n")[2], type=JobAnswer)
            if verb is Verb.STOP and is_running(job) is False:  # it has taken our step along
                return JobAnswer("")
            if done.returncode != EXIT_NO_JOB:
                lines = done.stderr.decode(errors="replace").splitlines()
                trouble = "\n".join(each for each in lines if "Exited with exit code" not in each)
    raise NoJob(f"cannot reach job {job}: {trouble}")


def is_running(job: str) -> bool | None:
    """None if SLURM does not say, as for a job that it has forgotten."""
    try:
        return commands.job(job).state is QueueState.RUNNING
    except SlurmError:
        return None
