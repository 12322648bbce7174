"""Removes the report or the metrics of an earlier run, which a reader would take for this run's.

It is done at the start, since a run may never get to write its own. A note that says "running" was
rejected: a full disk takes none, and format 1 has no such outcome.
"""

import contextlib
import os
from pathlib import Path

import msgspec

from safelaunch_agent.model.launch_error import LaunchError

METRICS_BEGIN = b"# HELP safelaunch_"


class _AnyReport(msgspec.Struct):
    format_version: int
    outcome: str
    exit_code: int


def remove(flag: str, path: str) -> None:
    """Any other file stays until this run has something to put in its place."""
    file = Path(os.path.realpath(path))
    if not _is_ours(file):
        return
    try:
        try:
            file.unlink()
        except PermissionError:  # of the folder
            os.truncate(file, 0)
    except OSError as error:
        if _is_ours(file):  # or else another node has been quicker
            raise LaunchError(
                f"{flag} {path} is an earlier run's, and cannot be removed: {error.strerror}; "
                "choose another"
            ) from None


def _is_ours(file: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, RecursionError, msgspec.DecodeError):
        if file.is_file():
            with file.open("rb") as opened:
                start = opened.read(len(METRICS_BEGIN))
                if start.startswith(b"{"):
                    return bool(msgspec.json.decode(start + opened.read(), type=_AnyReport))
                return start == METRICS_BEGIN
    return False
