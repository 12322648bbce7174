"""Seals a secret with munge, so that only its user can read it, on any node of the cluster.

So agents that srun has started, with no process of ours before them, can share one.
"""

import functools
import re
import shutil
import subprocess

from safelaunch_agent.slurm import config

TIMEOUT = 10.0
# So that no other credential of the user's, whose content a stranger may know, passes for ours.
LABEL = b"safelaunch secret "
# Valid, expired, from the future, and read before. The head hands out one for the job's whole life.
GENUINE = (0, 15, 16, 17)


class MungeError(Exception):
    pass


def works() -> bool:
    try:
        _own_uid()
    except MungeError:
        return False
    return True


def seal(secret: bytes) -> str:
    return _run("munge", f"--restrict-uid={_own_uid()}", given=LABEL + secret).decode().strip()


def unseal(credential: str) -> bytes:
    uid, content = _open(credential.encode())
    if uid != _own_uid() or not content.startswith(LABEL):
        raise MungeError(f"it is no secret of ours, but a credential of uid {uid}")
    return content.removeprefix(LABEL)


@functools.cache
def _own_uid() -> int:
    """As munge sees it. Inside a user namespace, `getuid` gives another."""
    return _open(_run("munge", "--no-input"))[0]


def _open(credential: bytes) -> tuple[int, bytes]:
    output = _run("unmunge", "--numeric", "--keys=UID", given=credential)
    if not (found := re.match(rb"UID:\s*(\d+).*\n\n?", output)):
        raise MungeError("unmunge names no user")
    return int(found[1]), output[found.end() :]


def _run(program: str, *options: str, given: bytes = b"") -> bytes:
    if not shutil.which(program):
        raise MungeError(f"{program} is not on PATH")
    socket = [f"--socket={path}"] if (path := config.munge_socket()) else []
    try:
        done = subprocess.run(
            [program, *socket, *options],
            input=given,
            capture_output=True,
            timeout=TIMEOUT,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MungeError(str(error)) from None
    if done.returncode not in GENUINE:
        raise MungeError(done.stderr.decode(errors="replace").strip() or f"{program} failed")
    return done.stdout
