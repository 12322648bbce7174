"""What the `safelaunch` that starts srun tells its agents, through their environment."""

import os
from collections.abc import Sequence

import msgspec

from safelaunch_agent.model.job_spec import Recovery
from safelaunch_agent.slurm import srun

VARIABLE = "_SAFELAUNCH_HANDOVER"


class Handover(msgspec.Struct, frozen=True):
    arguments: list[bytes]  # not on srun's command line, where a ":" would start another step
    port: int
    token: str  # by which the head proves itself; under --recover, the step's name
    secret: bytes
    variables: dict[str, str]  # those that had to be hidden from srun
    log_file: bytes | None
    recovery: Recovery | None


def environment(
    arguments: Sequence[str], port: int, token: str, secret: bytes, recovery: Recovery | None = None
) -> dict[str, str]:
    """For srun."""
    words = [os.fsencode(each) for each in arguments]
    handover = Handover(words, port, token, secret, srun.hidden_variables(), log_file(), recovery)
    return srun.environment() | {VARIABLE: msgspec.json.encode(handover).decode()}


def log_file() -> bytes | None:
    return os.readlink(b"/proc/self/fd/2") if os.path.isfile("/proc/self/fd/2") else None


def take() -> Handover | None:
    if VARIABLE not in os.environ:
        return None
    handover = msgspec.json.decode(os.environ.pop(VARIABLE), type=Handover)
    os.environ.update(handover.variables)
    return handover
