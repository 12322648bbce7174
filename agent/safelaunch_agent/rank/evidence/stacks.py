"""Shows the agent this process's threads."""

import itertools
import linecache
import signal
import threading
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType

from safelaunch_agent.model.rank_messages import MOST_THREADS, ThreadView
from safelaunch_agent.model.stacks import Frame, ThreadStack, shortened
from safelaunch_agent.model.wording import printable
from safelaunch_agent.rank import background
from safelaunch_agent.rank.evidence import live_frames

LIBRARY = threading.__file__.removesuffix("threading.py")
LONGEST_TEXT = 300
OUR_OWN_BUSINESS = ("finish", "_report_return", "_meet")  # what these call is not the script's
THREAD_ENTRY = ("_bootstrap", "_bootstrap_inner")


def view_threads(joining_threads: bool) -> tuple[ThreadView, ...]:
    """While the interpreter joins threads, those hold the exit; before and after, the main one."""
    frames = live_frames.frames()
    stacks = {
        thread: live_frames.outwards_from(frames[thread.ident])
        for thread in threading.enumerate()[:MOST_THREADS]
        if thread.ident in frames
    }
    errors = live_frames.exceptions()
    main = threading.main_thread()
    holders = {each for each in stacks if not each.daemon and each is not main and joining_threads}
    holders = holders or {main}
    for _ in stacks:
        holders |= {joined for each in holders for joined in _joined_by(stacks.get(each, []))}
    return tuple(
        ThreadView(
            thread.native_id or 0,
            ThreadStack(
                printable(_name_of(thread)),
                to_frames((frame, frame.f_lineno) for frame in reversed(stack)),
                _describe_handled(errors.get(thread.ident or 0)),
            ),
            holds_exit=thread in holders,
            in_destroy=any(frame.f_code.co_name == "destroy_process_group" for frame in stack),
            in_python_lock=_in_python_lock(stack),
            alarm=signal.getitimer(signal.ITIMER_REAL)[0] if thread is main else 0.0,
        )
        for thread, stack in stacks.items()
    )


def of_main() -> tuple[Frame, ...]:
    try:
        return shortened(live_frames.frames_of(live_frames.stack_of(background.main_ident)))
    except Exception:  # an audit hook has refused, or the thread has ended
        return ()


def _name_of(thread: threading.Thread) -> str:
    """A timer that waits has none of the user's code on its stack."""
    function = thread.function if isinstance(thread, threading.Timer) else None
    if not isinstance(code := getattr(function, "__code__", None), CodeType):
        return thread.name
    return f"{thread.name} (Timer for {Frame(code.co_filename, code.co_firstlineno, code.co_name)})"


def _in_python_lock(stack: list[FrameType]) -> bool:
    return bool(stack) and stack[0].f_globals.get("__name__") == "threading"


def _joined_by(stack: list[FrameType]) -> list[threading.Thread]:
    joins = (frame for frame in stack[:2] if frame.f_code is threading.Thread.join.__code__)
    return [live_frames.variables_of(frame)["self"] for frame in joins]


def to_frames(
    stack: Iterable[tuple[FrameType, int]], with_source: bool = True
) -> tuple[Frame, ...]:
    """The outermost first, and without our own."""
    visible = []
    for frame, line in stack:
        if not str(frame.f_globals.get("__name__")).startswith("safelaunch_agent."):
            if frame.f_code.co_name not in THREAD_ENTRY:
                visible.append((frame.f_code, line or 0))
        elif frame.f_code.co_name in OUR_OWN_BUSINESS:
            break
    return tuple(
        Frame(
            printable(code.co_filename),
            line,
            printable(code.co_name),
            _source(code, line) if with_source else "",
        )
        for code, line in shortened(visible)
    )


def _source(code: CodeType, line: int) -> str:
    return printable(linecache.getline(code.co_filename, line).strip()[:LONGEST_TEXT])


def exception_text(error: BaseException) -> str:
    lines = traceback.format_exception_only(type(error), error)
    return "".join(itertools.dropwhile(lambda line: line.startswith(" "), lines))  # a SyntaxError's


def headline(error: BaseException) -> str:
    first, _, rest = exception_text(error).rstrip().partition("\n")
    if not first.partition(":")[2].strip() and rest:  # the words begin on a later line
        words, _, rest = rest.lstrip().partition("\n")
        first = f"{first.rstrip()} {words}"
    # torch wraps the error of a loader's worker or a spawned child, whose words then come last.
    if rest.startswith(("Original Traceback", "Traceback (most recent")):
        first = f"{first} {rest.splitlines()[-1]}"
    return printable(first[:LONGEST_TEXT])


def _describe_handled(handled: object) -> str | None:
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    routine = (StopIteration, GeneratorExit)
    if not isinstance(error, BaseException) or isinstance(error, routine):
        return None
    # Python's own library waits inside such a handler, as `Pool.imap` does.
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_pythons = files and all(
        each.startswith(LIBRARY) and "-packages/" not in each for each in files
    )
    return None if is_pythons else headline(error)
