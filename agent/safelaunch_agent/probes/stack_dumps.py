"""Gets stacks from outside a process, for when it cannot be asked."""

import contextlib
import linecache
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from safelaunch_agent.model.rank_messages import STACK_SIGNAL_OFFSET
from safelaunch_agent.model.stacks import Crash, Frame, ThreadStack
from safelaunch_agent.model.wording import printable
from safelaunch_agent.probes import dump_formats, procfs
from safelaunch_agent.system import linux

STACK_SIGNAL = signal.SIGRTMIN + STACK_SIGNAL_OFFSET
POLLS, POLL = 25, 0.02
PY_SPY_TIMEOUT = 1.2


def by_signal(
    pid: int, thread: int, stack_file: str, wake: bool = False
) -> tuple[ThreadStack, ...]:
    """The handler runs on `thread`. A stopped process answers only if we may `wake` it."""
    stopped = procfs.state(pid) in ("T", "t")
    if not procfs.catches(pid, STACK_SIGNAL) or (stopped and not wake):  # it would be killed
        return ()
    text = ""
    with contextlib.suppress(OSError), open(stack_file, errors="replace") as file:
        file.seek(0, os.SEEK_END)
        # Once woken, the main thread would move on before another could show it.
        linux.signal_thread(pid, pid if stopped else thread, STACK_SIGNAL)
        if stopped:
            os.kill(pid, signal.SIGCONT)
        for _ in range(POLLS):  # faulthandler marks no end, so read until it rests
            time.sleep(POLL)
            more = file.read()
            if text and not more:
                break
            text += more
    return tuple(
        replace(each, frames=_with_source(each.frames))
        for each in dump_formats.read_faulthandler(text)
    )


def of_crash(crash_file: str) -> Crash | None:
    try:
        crash = dump_formats.read_crash(Path(crash_file).read_text(errors="replace"))
    except OSError:
        return None
    return crash and replace(crash, frames=_with_source(crash.frames))


def native(pid: int) -> tuple[ThreadStack, ...]:
    """Nothing unless py-spy is installed, and the kernel lets it attach."""
    search = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if py_spy := shutil.which("py-spy", path=search):
        command = [py_spy, "dump", "--native", "--json", f"--pid={pid}"]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(command, capture_output=True, timeout=PY_SPY_TIMEOUT)
            return dump_formats.read_py_spy(done.stdout, pid)
    return ()


def _with_source(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return tuple(
        replace(frame, source=printable(linecache.getline(frame.file, frame.line).strip()))
        for frame in frames
    )
