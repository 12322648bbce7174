"""Gets stacks from outside a process, for when it cannot be asked."""

import contextlib
import linecache
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from msgspec.structs import replace

from safelaunch_agent.model.stacks import Crash, Frame, ThreadStack
from safelaunch_agent.model.timeouts import LAST_MOMENT, TIME_FOR_CHILDREN, TIME_FOR_NATIVE_STACK
from safelaunch_agent.model.wording import printable
from safelaunch_agent.probes import dump_formats, process_tree, procfs, sleeps
from safelaunch_agent.system import linux

STACK_SIGNAL = signal.SIGRTMIN + 7
POLLS, POLL = 25, 0.02

_sources: dict[str, dict[int, str]] = {}  # each file's lines by number; none until it has answered


def by_signal(
    pid: int, thread: int, stack_file: str, wake: bool = False
) -> tuple[ThreadStack, ...]:
    """The handler runs on `thread`. A stopped process answers only if we may `wake` it."""
    text = _dump(pid, thread, stack_file, wake)
    return tuple(map(_with_sources, dump_formats.read_faulthandler(text)))


def of_children(pid: int, stack_file: str, fatal: bool) -> tuple[ThreadStack, ...]:
    """Of the forks and the loader's workers, which have our handler but no thread of ours.

    Unless the job is about to end, the signal must not cut a system call short, nor meet a stack
    that is changing. So it goes to a thread whose call the kernel restarts, or not at all.
    """
    stacks, deadline = [], time.monotonic() + TIME_FOR_CHILDREN
    for child in process_tree.below(pid):
        threads = procfs.numbered_entries(child.pid, "task")
        safe = [each for each in threads if sleeps.outlasts_signal(child.pid, each)]
        if time.monotonic() < deadline and (fatal or (safe and procfs.state(child.pid) != "R")):
            text = _dump(child.pid, safe[0] if safe else child.pid, stack_file, fatal)
            stacks.append(dump_formats.read_child(text))
    return tuple(dict.fromkeys(map(_with_sources, filter(None, stacks))))


def of_crashed_children(crash_file: str) -> tuple[ThreadStack, ...]:
    """Only the last."""
    return tuple(map(_with_sources, dump_formats.read_crashed_children(_read(crash_file))[-1:]))


def _dump(pid: int, thread: int, stack_file: str, wake: bool) -> str:
    stopped = procfs.state(pid) in ("T", "t")
    if not procfs.catches(pid, STACK_SIGNAL) or (stopped and not wake):  # it would be killed
        return ""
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
    return text


def of_crash(crash_file: str) -> Crash | None:
    crash = dump_formats.read_crash(_read(crash_file))
    return crash and replace(crash, frames=with_source(crash.frames))


def native(pid: int) -> tuple[ThreadStack, ...]:
    """Nothing unless py-spy is installed, and the kernel lets it attach."""
    search = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if py_spy := shutil.which("py-spy", path=search):
        command = [py_spy, "dump", "--native", "--json", f"--pid={pid}"]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(command, capture_output=True, timeout=TIME_FOR_NATIVE_STACK)
            return dump_formats.read_py_spy(done.stdout, pid)
    return ()


def _read(crash_file: str) -> str:
    try:
        return Path(crash_file).read_text(errors="replace")
    except OSError:
        return ""


def _with_sources(stack: ThreadStack) -> ThreadStack:
    return replace(stack, frames=with_source(stack.frames))


def with_source(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """A hung mount may be why a rank has failed, so each file is read once, on its own thread."""
    readers, deadline = [], time.monotonic() + LAST_MOMENT
    for file in {each.file for each in frames} - _sources.keys():
        reader = threading.Thread(target=_read_source, args=(file,), daemon=True)
        with contextlib.suppress(RuntimeError):  # the ranks may have used up the threads
            reader.start()
            _sources.setdefault(file, {})
            readers.append(reader)
    for reader in readers:
        reader.join(max(deadline - time.monotonic(), 0))
    return tuple(replace(each, source=_source_of(each)) for each in frames)


def _read_source(file: str) -> None:
    _sources[file] = dict(enumerate(linecache.getlines(file), 1))


def _source_of(frame: Frame) -> str:
    return printable(_sources.get(frame.file, {}).get(frame.line, "").strip())
