"""Ties a `safelaunch` process to the Python that has called `elastic_launch`."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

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
    import shutil

    from safelaunch_agent.system import linux

    pid, _, outcome_file = os.environ.pop(VARIABLE).partition(" ")
    linux.signal_at_parents_death(signal.SIGTERM, int(pid))
    try:
        yield outcome_file
    finally:
        if os.getppid() != int(pid):
            shutil.rmtree(os.path.dirname(outcome_file), ignore_errors=True)
