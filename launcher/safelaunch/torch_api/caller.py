"""Ties a `safelaunch` process to the Python that has called `elastic_launch`."""

import contextlib
import os
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path

import msgspec

from safelaunch_agent.model.incidents import Cause, Incident, Verdict
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.outcome import JobOutcome
from safelaunch_agent.system import linux

VARIABLE = "_SAFELAUNCH_CALLER"


def as_variable(outcome_file: Path) -> dict[str, str]:
    """The file lies in a folder that is this call's alone."""
    return {VARIABLE: f"{os.getpid()} {outcome_file}"}


@contextlib.contextmanager
def following() -> Iterator[str | None]:
    """Gives the file in which the caller expects the outcome. If the caller dies, the job stops."""
    if VARIABLE not in os.environ:
        yield None
        return
    pid, _, outcome_file = os.environ.pop(VARIABLE).partition(" ")
    linux.signal_at_parents_death(signal.SIGTERM, int(pid))
    try:
        yield outcome_file
    except LaunchError as error:
        cause = Incident(Cause.BAD_INPUT, linux.HOST, str(error), error.exit_code)
        Path(outcome_file).write_bytes(msgspec.json.encode(JobOutcome(Verdict(cause), [], {})))
        raise
    finally:
        if os.getppid() != int(pid):
            shutil.rmtree(os.path.dirname(outcome_file), ignore_errors=True)
