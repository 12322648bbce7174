"""Learns how the script ended, while the interpreter is still on its way out.

An uncaught exception stays in `sys.last_value`. An uncaught `SystemExit` leaves no trace that
`atexit` or `sys.excepthook` can see; all that the interpreter does is read its `code`. So that
attribute is wrapped: a read with no Python frame beneath it is the interpreter's own.
"""

import ctypes
import functools
import gc
import os
import sys
import traceback
from typing import NoReturn

from safelaunch_agent.protocol.stacks import Frame
from safelaunch_agent.rank.stacks import to_frames

INTERRUPTED = 130

_exits: list[tuple[SystemExit, object]] = []
_sites: dict[int, tuple[Frame, ...]] = {}  # of the last `sys.exit()`, by its exception's id


def watch() -> None:
    slot = vars(SystemExit)["code"]

    def read(error: SystemExit) -> object:
        code = slot.__get__(error)
        if sys._getframe().f_back is None:
            _exits.append((error, code))
        return code

    # A built-in type refuses setattr; the dictionary behind its read-only view does not.
    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(read, slot.__set__, slot.__delete__, slot.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))

    if sys.version_info < (3, 12):
        # The built-in one makes no exception object unless somebody catches it.
        @functools.wraps(sys.exit)
        def exit(code: object = None, /) -> NoReturn:
            arguments = code if isinstance(code, tuple) else [] if code is None else [code]
            raise _note_site(SystemExit(*arguments))

        sys.exit = exit


def _note_site(error: SystemExit) -> SystemExit:
    """Before 3.12 the interpreter keeps its traceback from us. Real frames would keep objects."""
    _sites.clear()
    if _status(error.code):
        _sites[id(error)] = to_frames(reversed(list(traceback.walk_stack(sys._getframe(1)))))
    return error


def site_of(error: BaseException) -> tuple[Frame, ...]:
    return _sites.get(id(error), ()) if isinstance(error, SystemExit) else ()


def outcome() -> tuple[int, BaseException | None]:
    """The script's status, and the exception that ended it if that is not 0."""
    if _exits:
        error, code = _exits.pop()
        _exits.clear()  # the traceback holds the script's frames, whose objects must die on time
        return _status(code), error if _status(code) else None
    # pytest and interactive consoles set these too, for exceptions that they caught.
    trace = getattr(sys, "last_traceback", None)
    if trace and trace.tb_frame.f_back is None and sys.last_value:
        outermost = trace.tb_frame.f_code.co_name
        if outermost in ("<module>", "_run_module_as_main"):
            interrupted = isinstance(sys.last_value, KeyboardInterrupt)
            return INTERRUPTED if interrupted else 1, sys.last_value
    last = getattr(sys, "last_value", None)
    names = getattr(sys.modules.get("__main__"), "__dict__", ())
    never_ran = all(str(name).startswith("__") for name in names)
    if isinstance(last, SyntaxError) and never_ran and os.path.isfile(last.filename or ""):
        return 1, last
    return 0, None


def error_in_flight() -> BaseException | None:
    """The exception that the caller is handling or unwinding. It may yet be caught."""
    error = sys.exc_info()[1]
    ends_well = isinstance(error, SystemExit) and _status(error.code) == 0
    return None if ends_well or isinstance(error, GeneratorExit) else error


def _status(code: object) -> int:
    if code is None:
        return 0
    return code & 0xFF if isinstance(code, int) else 1
