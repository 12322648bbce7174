"""Learns how the script ended, while the interpreter is still on its way out.

An uncaught exception stays in `sys.last_value`. An uncaught `SystemExit` leaves no trace that
`atexit` or `sys.excepthook` can see; all that the interpreter does is read its `code`. So that
attribute is wrapped: a read with no Python frame beneath it is the interpreter's own.
"""

import ctypes
import functools
import gc
import sys
from typing import NoReturn

INTERRUPTED = 130

_exits: list[tuple[SystemExit, object]] = []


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
            raise SystemExit(*(code if isinstance(code, tuple) else [] if code is None else [code]))

        sys.exit = exit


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
