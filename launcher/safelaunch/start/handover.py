"""What the `safelaunch` that starts srun tells its agents, through their environment."""

import os

import msgspec

from safelaunch_agent.model.job_spec import Recovery
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.version import PROTOCOL_VERSION

VARIABLE = "_SAFELAUNCH_HANDOVER"


class Handover(msgspec.Struct, frozen=True):
    arguments: list[bytes]  # not on srun's command line, where a ":" would start another step
    legacy: bool
    secret: bytes
    variables: dict[str, str]  # those that had to be hidden from srun
    after_term: float | None  # a container has no slurm.conf
    log_file: bytes | None
    outcome_file: str | None
    tasks: bytes | None  # under --per-task
    port: int = 0
    token: str = ""  # by which the head proves itself; under --recover, the step's name
    proxy_port: int | None = None
    recovery: Recovery | None = None

    def as_variable(self) -> dict[str, str]:
        return {VARIABLE: f"{PROTOCOL_VERSION} {msgspec.json.encode(self).decode()}"}


def log_file() -> bytes | None:
    return os.readlink(b"/proc/self/fd/2") if os.path.isfile("/proc/self/fd/2") else None


def take() -> Handover | None:
    if VARIABLE not in os.environ:
        return None
    version, _, text = os.environ.pop(VARIABLE).partition(" ")
    if version != str(PROTOCOL_VERSION):
        raise LaunchError(
            "the batch script's safelaunch is of another version than this one, "
            f"in {os.path.dirname(os.path.dirname(__file__))}; install the same for both"
        )
    handover = msgspec.json.decode(text, type=Handover)
    os.environ.update(handover.variables)
    return handover
