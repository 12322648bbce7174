"""A job's history on disk. Each entry is a file that appears whole, so no writer can damage it."""

import contextlib
import os
import re
import shlex
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

import msgspec

from safelaunch_agent.model.job_history import AnyEntry, in_order
from safelaunch_agent.output.report_file import replace_file

DAY = 24 * 3600
KEPT_FOR = 90 * DAY
FOLDERS_NAME = re.compile(r"(until-\d+-)?\d+(_\d+)?@.*")
ENTRYS_NAME = re.compile(r"\d{3,}-\d+\.\d{6}-[0-9a-f]{4}\.json")


def default_root() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    # A user without a home, as in a container, must not get a folder called "~".
    return Path("/nonexistent" if state.startswith("~") else state, "safelaunch")


def folder_of(root: Path, cluster: str, job: str) -> Path:
    """Clusters that share a home directory count their jobs each by itself."""
    return root / f"{job}@{cluster}"


def find(root: Path, job: str) -> list[Path]:
    return sorted(root.glob(f"{job}@*"))


def read(folder: Path) -> list[AnyEntry]:
    """An entry that cannot be read is left out: a node that dies may leave its file empty."""
    entries: list[AnyEntry] = []
    for file in folder.glob("[0-9]*.json"):
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            entries.append(msgspec.json.decode(file.read_bytes(), type=AnyEntry))
    return in_order(entries)


def write(folder: Path, entry: AnyEntry) -> None:
    name = f"{entry.requeues:03}-{entry.time:.6f}-{uuid.uuid4().hex[:4]}.json"
    replace_file(folder / name, msgspec.json.encode(entry) + b"\n")


def set_aside(folder: Path) -> None:
    """SLURM's ids come round again."""
    folder.rename(folder.with_name(f"until-{time.time():.0f}-{folder.name}"))


def as_text(command: Sequence[str]) -> str:
    return os.fsencode(shlex.join(command)).decode(errors="replace")


def prune(root: Path) -> None:
    """Once a day, however many jobs start. It removes only files that we have written."""
    stamp, now = root / ".pruned", time.time()
    with contextlib.suppress(OSError):
        if stamp.exists() and now - stamp.stat().st_mtime < DAY:
            return
        stamp.touch()
        for folder in root.iterdir():
            with contextlib.suppress(OSError):
                if FOLDERS_NAME.fullmatch(folder.name) and now - folder.lstat().st_mtime > KEPT_FOR:
                    for entry in folder.iterdir():
                        if ENTRYS_NAME.fullmatch(entry.name):
                            entry.unlink()
                    folder.rmdir()
