"""Hides the errors that our ending causes in daemon threads and destructors."""

from collections.abc import Callable
from typing import Any

from safelaunch_agent.rank import hooks
from safelaunch_agent.rank.hooks import Hook

_tests: list[Callable[[Any], bool]] = []


def hide(is_ours: Callable[[Any], bool]) -> None:
    """`is_ours` gets the argument of `sys.unraisablehook` or of `threading.excepthook`."""
    tests = _tests  # our globals may be gone when the hooks run
    tests.append(is_ours)

    def report_others(report: Callable[[Any], object], failure: Any) -> None:
        if not any(test(failure) for test in tests):
            report(failure)

    hooks.add(Hook.UNRAISABLE_ERROR, report_others)
    hooks.add(Hook.THREAD_ERROR, report_others)


def hide_those_of(module: str, kind: type[BaseException] = BaseException) -> None:
    def passed_through(failure: Any) -> bool:
        trace = failure.exc_traceback
        while trace and trace.tb_frame.f_globals.get("__name__") != module:
            trace = trace.tb_next
        return trace is not None and issubclass(failure.exc_type, kind)

    hide(passed_through)
