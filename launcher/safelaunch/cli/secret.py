"""The job's secret. No option carries it, since every user of a node can read a command line."""

import codecs
import os
import secrets

from safelaunch_agent.model.launch_error import LaunchError

VARIABLE = "SAFELAUNCH_SECRET"
LONGEST = 65536


def take(file: str | None) -> bytes | None:
    """It is removed from the environment, which the ranks inherit."""
    from_variable = os.environb.pop(VARIABLE.encode(), None)
    if not file:
        if from_variable is not None and not _trim(from_variable):
            raise LaunchError(f"{VARIABLE} is empty; give it a value, or unset it")
        return from_variable and _trim(from_variable)
    try:
        with open(file, "rb") as source:
            secret = _trim(source.read(LONGEST))
    except OSError as error:
        raise LaunchError(f"--secret-file {file}: {error.strerror}; check the path") from None
    if not secret:
        raise LaunchError(f"--secret-file {file} is empty; try: openssl rand -hex 32 > {file}")
    return secret


def _trim(secret: bytes) -> bytes:
    """It stays bytes, since it need not be text. What an editor puts around it is left out."""
    return secret.removeprefix(codecs.BOM_UTF8).strip()


def invent() -> bytes:
    return secrets.token_bytes(32)
