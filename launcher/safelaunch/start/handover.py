"""What the `safelaunch` that starts srun tells its agents, through their environment."""

import os

import msgspec

VARIABLE = "_SAFELAUNCH_HANDOVER"


class Handover(msgspec.Struct, frozen=True):
    arguments: list[bytes]  # not on srun's command line, where a ":" would start another step
    port: int
    token: str
    secret: bytes
    variables: dict[str, str]  # those that had to be hidden from srun
    log_file: bytes | None


def take() -> Handover | None:
    if VARIABLE not in os.environ:
        return None
    handover = msgspec.json.decode(os.environ.pop(VARIABLE), type=Handover)
    os.environ.update(handover.variables)
    return handover
