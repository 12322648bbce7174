"""Shows the agent this process's threads."""

import faulthandler
import os
import signal
import sys
import threading
import traceback
from types import FrameType

from safelaunch_agent.protocol.rank_messages import STACK_SIGNAL_OFFSET, ThreadView

DEEPEST_STACK = 20
THREAD_ENTRY = ("_bootstrap", "_bootstrap_inner")


def dump_on_signal(path: str) -> None:
    """For when the heartbeat thread cannot answer: in a forked child, or during finalisation."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_CLOEXEC, 0o600)
    faulthandler.register(signal.SIGRTMIN + STACK_SIGNAL_OFFSET, descriptor, all_threads=True)


def view_threads(joining_threads: bool) -> tuple[ThreadView, ...]:
    """While the interpreter joins threads, those hold the exit; before and after, the main one."""
    frames = sys._current_frames()
    stacks = {
        thread: [frame for frame, _ in traceback.walk_stack(frames[thread.ident])]
        for thread in threading.enumerate()
        if thread.ident in frames
    }
    main = threading.main_thread()
    holders = {each for each in stacks if not each.daemon and each is not main and joining_threads}
    holders = holders or {main}
    if not joining_threads and _in_python_lock(stacks.get(main, [])):
        # An exit handler that waits for a queue or an event mostly waits for a daemon thread.
        holders |= {thread for thread in stacks if not _is_housekeeping(thread)}
    for _ in stacks:
        holders |= {joined for each in holders for joined in _joined_by(stacks.get(each, []))}
    return tuple(
        ThreadView(
            thread.native_id or 0,
            thread.name,
            holds_exit=thread in holders,
            in_destroy=any(frame.f_code.co_name == "destroy_process_group" for frame in stack),
            in_python_lock=_in_python_lock(stack),
            stack=_format(stack),
        )
        for thread, stack in stacks.items()
    )


def _in_python_lock(stack: list[FrameType]) -> bool:
    return bool(stack) and stack[0].f_globals.get("__name__") == "threading"


def _is_housekeeping(thread: threading.Thread) -> bool:
    return type(thread).__module__.startswith("tqdm") or "_pin_memory_loop" in thread.name


def _joined_by(stack: list[FrameType]) -> list[threading.Thread]:
    joins = (frame for frame in stack[:2] if frame.f_code is threading.Thread.join.__code__)
    return [frame.f_locals["self"] for frame in joins]


def _format(stack: list[FrameType]) -> str:
    visible = [
        (frame, frame.f_lineno)
        for frame in stack
        if not str(frame.f_globals.get("__name__")).startswith("safelaunch_agent.")
    ]
    visible = [each for each in visible if each[0].f_code.co_name not in THREAD_ENTRY]
    summary = traceback.StackSummary.extract(reversed(visible[:DEEPEST_STACK]))
    return "".join(summary.format()).encode(errors="backslashreplace").decode()
