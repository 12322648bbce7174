"""The job's secret. No option carries it, since every user of a node can read a command line."""

import os
import secrets

from safelaunch_agent.runtime.spec import LaunchError

VARIABLE = "SAFELAUNCH_SECRET"
LONGEST = 65536


def take(file: str | None) -> bytes | None:
    """It is removed from the environment, which the ranks inherit."""
    from_variable = os.environb.pop(VARIABLE.encode(), None)
    if not file:
        if from_variable is not None and not from_variable.strip():
            raise LaunchError(f"{VARIABLE} is empty; give it a value, or unset it")
        return from_variable and from_variable.strip()
    try:
        with open(file, "rb") as source:
            secret = source.read(LONGEST).strip()
    except OSError as error:
        raise LaunchError(f"--secret-file {file}: {error.strerror}; check the path") from None
    if not secret:
        raise LaunchError(f"--secret-file {file} is empty; try: openssl rand -hex 32 > {file}")
    return secret


def invent() -> bytes:
    return secrets.token_bytes(32)
