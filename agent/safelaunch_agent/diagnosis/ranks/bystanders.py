"""What is known to hold no results, although it wakes up again and again.

Nothing that shows from outside tells these from a slow upload, so they are known by name.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch_agent.model.stacks import Frame, is_installed

PROGRESS_BARS = frozenset({"tqdm", "rich"})
# Their threads and processes wake only those who wait inside the same library.
# For each, a pattern for the name and the command of its processes.
LIBRARIES = {
    "torch/utils/data": r"^pt_data_worker ",
    "torch/_inductor": r"/torch/_inductor/compile_worker/",
    "wandb": r"/wandb/bin/| -m wandb service|^wandb-service",
    **dict.fromkeys(("tensorboard", "tensorboardX", "sentry_sdk", "prometheus_client"), ""),
}
_PACKAGE = re.compile(rf"-packages/({'|'.join([*LIBRARIES, *PROGRESS_BARS])})/")

_MONITORS = (
    r"(nvidia-smi|rocm-smi|rocm_smi\.py|amd-smi|dcgmi|gpustat|nvitop|nvtop|tensorboard"
    r"|top|htop|free|vmstat|iostat|mpstat|pidstat|dstat|sar|watch)"
)
_MONITOR = re.compile(rf"(python\S* (-m |\S*/)?)?{_MONITORS} |tail (.* )?(-[a-z]*[fF]|--follow)")
_LOOP_WITH_MONITOR = re.compile(rf"\w*sh -c .*\bwhile\b.*\bdo\b(.*[;&|])?\s*{_MONITORS}\b", re.S)


@dataclass(frozen=True)
class Program:
    """A process, and what it runs."""

    pid: int
    parent: int
    name: str
    command: str
    input_pipe: str = ""
    output_pipe: str = ""


def library_of_thread(frames: Sequence[Frame]) -> str | None:
    """None if any of the user's code is on its stack."""
    if not all(is_installed(frame.file) for frame in frames):
        return None
    outermost = next((frame.file for frame in frames if "-packages/" in frame.file), "")
    return match[1] if (match := _PACKAGE.search(outermost)) else None


def library_of_process(program: Program) -> str | None:
    text = f"{program.name} {program.command}"
    return next((name for name, each in LIBRARIES.items() if each and re.search(each, text)), None)


def libraries_awaited(frames: Sequence[Frame]) -> set[str]:
    """A progress bar is on the stack of a loop that waits, but is never what that waits for."""
    return {match[1] for each in frames if (match := _PACKAGE.search(each.file))} - PROGRESS_BARS


class Monitors:
    """Finds the programs that only watch, the loops that run them, and what reads their output."""

    def __init__(self) -> None:
        self._started_by: defaultdict[int, set[int]] = defaultdict(set)

    def note(self, program: Program) -> None:
        if _is_monitor(program):
            self._started_by[program.parent].add(program.pid)

    def among(self, programs: Sequence[Program]) -> set[int]:
        """A loop's other children are not among them, since it may also run an upload."""
        found = [each for each in programs if _is_monitor(each)]
        loops = [each for each in programs if self._is_loop(each)]
        while more := [each for each in programs if _serves(each, found, loops)]:
            found += more
        return {each.pid for each in (*found, *loops)}

    def _is_loop(self, program: Program) -> bool:
        repeats = len(self._started_by[program.pid]) > 1
        return repeats or bool(_LOOP_WITH_MONITOR.match(_without_folder(program.command)))


def _is_monitor(program: Program) -> bool:
    """A script's name is its own, while its command begins with its interpreter."""
    return any(map(_MONITOR.match, (f"{program.name} ", f"{_without_folder(program.command)} ")))


def _serves(program: Program, monitors: list[Program], loops: list[Program]) -> bool:
    pipes = {each.output_pipe for each in (*monitors, *loops)} - {""}
    is_child = any(each.pid == program.parent for each in monitors)
    return program not in monitors and (is_child or program.input_pipe in pipes)


def _without_folder(command: str) -> str:
    first, space, rest = command.partition(" ")
    return first.rpartition("/")[2] + space + rest
