"""Writes the report, whole or not at all."""

import contextlib
import datetime
import os
import uuid
from collections.abc import Sequence
from pathlib import Path

import msgspec

from safelaunch_agent.diagnosis import report
from safelaunch_agent.protocol.history import AttemptRecord
from safelaunch_agent.protocol.incidents import Verdict
from safelaunch_agent.runtime.site import Site

DEFAULT_NAME = "report.json"


class _Signed(msgspec.Struct):
    origin: report.Origin


def write(site: Site, verdict: Verdict, attempts: Sequence[AttemptRecord], whole_job: bool) -> None:
    """The head writes before any other node has the verdict, and those leave its file alone."""
    spec = site.spec
    path = Path(spec.report) if spec.report else site.log_folder and site.log_folder / DEFAULT_NAME
    if path is None or _job_of(path) == site.job:
        return
    words = (*spec.command.program, *spec.command.arguments)
    started = datetime.datetime.fromtimestamp(site.started, datetime.timezone.utc)
    origin = report.Origin(
        site.job,
        site.host,
        whole_job,
        started.isoformat(timespec="milliseconds"),
        [os.fsencode(word).decode(errors="replace") for word in words],
    )
    try:
        replace_file(path, report.encode(report.build(verdict, attempts, origin)))
    except OSError as error:
        site.console.say(f"warning: cannot write the report {path}: {error.strerror}")


def _job_of(path: Path) -> str | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if path.is_file():
            return msgspec.json.decode(path.read_bytes(), type=_Signed).origin.job
    return None


def replace_file(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
        path.write_bytes(content)
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
