"""Learns how the script ended, while the interpreter is still on its way out.

An uncaught exception stays in `sys.last_value`. An uncaught `SystemExit` leaves no trace that
`atexit` or `sys.excepthook` can see; all that the interpreter does is read its `code`. So that
attribute is wrapped: a read with no Python frame beneath it is the interpreter's own.
"""

import ctypes
import functools
import gc
import sys
import traceback
from typing import NoReturn

from safelaunch_agent.diagnosis.root_cause import means_lost_peer
from safelaunch_agent.protocol.rank_messages import Returned, ScriptError

LONGEST_ERROR = 300
INTERRUPTED = 130

_exit_codes: list[object] = []


def watch() -> None:
    slot = vars(SystemExit)["code"]

    def read(error: SystemExit) -> object:
        code = slot.__get__(error)
        if sys._getframe().f_back is None:
            _exit_codes.append(code)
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


def outcome() -> Returned:
    if _exit_codes:
        code = _exit_codes[-1]
        message = None if code is None or isinstance(code, int) else _summarise(SystemExit(code))
        return Returned(_status(code), message)
    # pytest and interactive consoles set these too, for exceptions that they caught.
    trace = getattr(sys, "last_traceback", None)
    if trace and trace.tb_frame.f_back is None and sys.last_value:
        outermost = trace.tb_frame.f_code.co_name
        if outermost in ("<module>", "_run_module_as_main"):
            status = INTERRUPTED if isinstance(sys.last_value, KeyboardInterrupt) else 1
            return Returned(status, _summarise(sys.last_value))
    return Returned(0)


def error_in_flight() -> ScriptError | None:
    """The exception that the caller is handling or unwinding. It may yet be caught."""
    error = sys.exc_info()[1]
    if error is None or isinstance(error, GeneratorExit):
        return None
    if isinstance(error, SystemExit) and _status(error.code) == 0:
        return None
    return _summarise(error)


def _status(code: object) -> int:
    if code is None:
        return 0
    return code & 0xFF if isinstance(code, int) else 1


def _summarise(error: BaseException) -> ScriptError:
    lines = traceback.format_exception_only(type(error), error)
    text = "".join(line for line in lines if not line.startswith(" "))
    headline = "".join(c if c.isprintable() else " " for c in text.partition("\n")[0])
    return ScriptError(headline[:LONGEST_ERROR], means_lost_peer(text))
