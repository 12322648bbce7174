"""Looks into the script's files, to see whether a waiting rank would catch a timeout.

From outside, since parsing in a rank repeats the file's warnings. And on a thread, since the file
system may be just what hangs.
"""

import ast
import os
import time
import warnings
from pathlib import Path

from msgspec.structs import replace

from safelaunch_agent.diagnosis.ranks.catching import may_catch
from safelaunch_agent.model.rank_messages import Evidence
from safelaunch_agent.model.stacks import is_installed
from safelaunch_agent.model.waits import Escape, WayOut
from safelaunch_agent.model.wording import printable
from safelaunch_agent.system.tasks import in_thread, spawn

Line = tuple[bytes, int]

warnings.filterwarnings("ignore", module="<unknown>")  # the name under which `ast` parses


class Sources:
    def __init__(self) -> None:
        self._ranks_started = time.time()
        self._may_catch: dict[Line, bool] = {}

    def add_way_out(self, evidence: Evidence) -> Evidence:
        """A line that has not yet been read counts as one that catches."""
        if unread := [line for line in evidence.guarded_lines if line not in self._may_catch]:
            self._may_catch |= dict.fromkeys(unread, True)
            spawn(self._read(unread))
        for file, number in evidence.guarded_lines:
            if self._may_catch[file, number] and not evidence.way_out:
                place = printable(f"{os.fsdecode(file)}:{number}")
                return replace(evidence, way_out=WayOut(Escape.CATCHES, place))
        return evidence

    async def _read(self, lines: list[Line]) -> None:
        self._may_catch |= await in_thread(lambda: {line: self._judge(*line) for line in lines})

    def _judge(self, file: bytes, number: int) -> bool:
        path = Path(os.fsdecode(file))
        try:
            if path.stat().st_mtime > self._ranks_started:  # its lines may have moved
                return True
            return may_catch(ast.parse(path.read_bytes()), number, is_installed(str(path)))
        except (OSError, SyntaxError, ValueError, RecursionError):
            return True
