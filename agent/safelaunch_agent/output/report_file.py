"""Writes the report, whole or not at all."""

import contextlib
import datetime
import os
import uuid
from collections.abc import Sequence
from pathlib import Path

import msgspec

from safelaunch_agent.model import report
from safelaunch_agent.model.history import AttemptRecord
from safelaunch_agent.model.incidents import Verdict
from safelaunch_agent.model.job_spec import Command
from safelaunch_agent.model.notices import Sayer, warning
from safelaunch_agent.model.outcome import JobOutcome, OwnRank
from safelaunch_agent.output.logs import Logs
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import in_thread, with_pauses

DEFAULT_NAME = "report.json"
ORIGIN_WITHIN = 1024  # bytes; every node looks there, and a large job's report has millions


class ReportFile:
    def __init__(self, path: str | None, command: Command, logs: Logs, say: Sayer) -> None:
        """Without a `path` it goes beside the logs, if those are kept."""
        self._path = path
        self._words = (*command.program, *command.arguments)
        self._logs = logs
        self._say = say
        self._slow: list[report.SlowNote] = []
        self._started = datetime.datetime.now(datetime.timezone.utc)

    @property
    def is_wanted(self) -> bool:
        return bool(self._path) or self._logs.are_kept

    def add_slow(self, note: report.SlowNote) -> None:
        self._slow.append(note)

    async def write(
        self, job_id: str, verdict: Verdict, attempts: Sequence[AttemptRecord], whole_job: bool
    ) -> None:
        """The head writes before any other node has the verdict, and those leave its file alone."""
        folder = self._logs.kept_folder
        path = Path(self._path) if self._path else folder and folder / DEFAULT_NAME
        if path is None or (not whole_job and await in_thread(_is_of_job, path, job_id)):
            return
        started = self._started.isoformat(timespec="milliseconds")
        command = [os.fsencode(word).decode(errors="replace") for word in self._words]
        origin = report.Launch(job_id, HOST, whole_job, started, command)
        content = report.build(verdict, attempts, origin)
        content.slow = list(self._slow)
        for record, attempt in zip(attempts, content.attempts, strict=True):
            async for node in with_pauses(record.ends):
                attempt.ranks += report.ranks_of(node)
        try:
            await in_thread(lambda: replace_file(path, report.encode(content)))
        except OSError as error:
            self._say(warning(f"cannot write the report {path}: {error.strerror}"))

    def write_outcome(
        self, path: str, verdict: Verdict, attempts: Sequence[AttemptRecord], own: list[OwnRank]
    ) -> None:
        nodes = attempts[-1].ends if attempts else []
        codes = {end.rank: end.returncode for node in nodes for end in node.ranks}
        try:
            Path(path).write_bytes(msgspec.json.encode(JobOutcome(verdict, own, codes)))
        except OSError as error:
            self._say(warning(f"cannot tell elastic_launch the outcome: {error}"))


def _is_of_job(path: Path, job_id: str) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return job_id.encode() in file.read(ORIGIN_WITHIN)
    return False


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
