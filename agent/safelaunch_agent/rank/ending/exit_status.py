"""Learns how the script ended, while the interpreter is still on its way out.

An uncaught exception stays in `sys.last_value`. An uncaught `SystemExit` leaves no trace that
`atexit` or `sys.excepthook` can see; all that the interpreter does is read its `code`. So we
hook that attribute. It is not pretty, and each other way does more to the script:

- The exit code, seen from outside, comes too late. A rank that has failed must skip the barrier,
  and must fail the job even if a thread keeps its process alive.
- A hook on `sys.exit` alone misses `raise SystemExit(main())`.
- A runner around the script shows in every stack, and cannot reach a Python beneath a wrapper.
- A trace function slows every line. `sys.monitoring` needs Python 3.12, and would run our code
  for each frame that any exception leaves, in every thread, even at the recursion limit.
"""

import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.rank import hooks
from safelaunch_agent.rank.evidence.stacks import to_frames

INTERRUPTED = 130

_exits: list[tuple[SystemExit, object]] = []
_sites: dict[int, tuple[Frame, ...]] = {}  # of the last `sys.exit()`, by its exception's id


def watch() -> None:
    hooks.add(hooks.Hook.EXIT_CODE, _note_exit)
    if sys.version_info < (3, 12):
        hooks.add(hooks.Hook.EXIT, _exit)


def _note_exit(read_code: Callable[[SystemExit], object], error: SystemExit) -> object:
    _exits.append((error, code := read_code(error)))
    return code


def _exit(exit: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Before 3.12 there is no exception object unless it is caught, and then no traceback."""
    try:
        exit(*args, **kwargs)
    except SystemExit as error:
        _sites.clear()
        if _status(error.code):  # as text, since real frames would keep their objects alive
            stack = list(traceback.walk_stack(sys._getframe()))
            _sites[id(error)] = to_frames(reversed(stack))
        raise


def frames_of(error: BaseException) -> tuple[Frame, ...]:
    return _sites.get(id(error), ()) if isinstance(error, SystemExit) else ()


def outcome() -> tuple[int, BaseException | None]:
    """The script's status, and the exception that ended it if that is not 0."""
    if _exits:
        error, code = _exits.pop()
        _exits.clear()  # the traceback holds the script's frames, whose objects must die on time
        # After an uncaught exception, it is `sys.excepthook` that has exited.
        return _status(code), (_uncaught() or error) if _status(code) else None
    if uncaught := _uncaught():
        return INTERRUPTED if isinstance(uncaught, KeyboardInterrupt) else 1, uncaught
    last = getattr(sys, "last_value", None)
    names = getattr(sys.modules.get("__main__"), "__dict__", ())
    never_ran = all(str(name).startswith("__") for name in names)
    if isinstance(last, SyntaxError) and never_ran and os.path.isfile(last.filename or ""):
        return 1, last
    return 0, None


def _uncaught() -> BaseException | None:
    """pytest and interactive consoles set `sys.last_value` too, for exceptions that they caught."""
    trace = getattr(sys, "last_traceback", None)
    if trace and trace.tb_frame.f_back is None:
        at_top = trace.tb_frame.f_code.co_name in ("<module>", "_run_module_as_main")
        return sys.last_value if at_top else None
    return None


def error_in_flight() -> BaseException | None:
    """The exception that the caller is handling or unwinding. It may yet be caught."""
    error = sys.exc_info()[1]
    ends_well = isinstance(error, SystemExit) and _status(error.code) == 0
    return None if ends_well or isinstance(error, GeneratorExit) else error


def _status(code: object) -> int:
    if code is None:
        return 0
    return code & 0xFF if isinstance(code, int) else 1
