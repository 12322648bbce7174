"""From the command line and the environment to `Options`."""

import contextlib
import difflib
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

from safelaunch.cli import secret
from safelaunch.cli.grammar import normalise
from safelaunch.cli.options import Flag, Options, flags
from safelaunch_agent.model.job_spec import LARGEST_NUMBER
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import warning
from safelaunch_agent.output import earlier_runs
from safelaunch_agent.output.console import say_now

SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Paths, and what is matched against output or put into it. All else travels as text.
ANY_BYTES = {
    *(
        "secret_file",
        "report",
        "log_dir",
        "metrics_file",
        "history_dir",
        "on_event",
        "before_restart",
        "checkpoint_dir",
        "srun_args",
        "agent_prefix",
        "log_line_prefix_template",
    ),
    *("duplicate_stdout_filters", "duplicate_stderr_filters"),
}
UNDER_RECOVER: dict[str, Any] = {
    "max_restarts": 100,
    "heartbeat_timeout": 30.0,
    "requeue": True,
}
OF_THE_PROGRAM = {"--module", "--no-python", "--run-path", "--per-task", "--wrap"}
RESULT_FILES = ("report", "metrics_file")
NO_RUN = {"help", "version", "print_completion", "dry_run"}
WANTED = {bool: "1 or 0", int: "a whole number", float: "a number of seconds"}


def parse(arguments: Sequence[str], legacy: bool = False) -> Options:
    _warn_of_misspelt_variables()
    typed, script = normalise(arguments, flags(legacy))
    if "--help" in typed:  # whatever is wrong with the values
        return Options(help=True)
    values = {}
    for flag, source, text in _given(typed):
        if flag.field not in ANY_BYTES and os.fsencode(text).decode(errors="replace") != text:
            raise LaunchError(f"{source} is {text!r}, which is no UTF-8; type it again")
        values[flag.field] = _convert(text, source, flag.kind)
    return Options(script or None, **(UNDER_RECOVER if values.get("recover") else {}) | values)


def parse_own(arguments: Sequence[str]) -> Options:
    """Those that go with a `LaunchConfig`, into which torch has already read its variables."""
    typed, script = normalise(arguments, flags())
    if script:
        raise LaunchError(f"{script[0]!r} is no option")
    for name in typed.keys() & OF_THE_PROGRAM:
        raise LaunchError(f"{name} cannot be used with --wrap or elastic_launch; drop it")
    given = (each for each in _given(typed) if not each[1].startswith("PET_"))
    values = {flag.field: _convert(text, source, flag.kind) for flag, source, text in given}
    return Options(**values)


def sources(arguments: Sequence[str], legacy: bool, recovers: bool) -> dict[str, str]:
    """Where each option that is not at its default came from, by its field in `Options`."""
    typed, _ = normalise(arguments, flags(legacy))
    implied = UNDER_RECOVER if recovers else {}
    return dict.fromkeys(implied, "--recover") | {
        flag.field: "the command line" if source in typed else source
        for flag, source, _ in _given(typed)
    }


def remove_earlier_results(arguments: Sequence[str], legacy: bool = False) -> None:
    """It comes before `parse`, since a run that ends on bad input is a run too."""
    try:
        typed, _ = normalise(arguments, flags(legacy))
    except LaunchError:
        typed = _salvage(arguments, flags(legacy))
    given = {}
    for flag, source, text in _given(typed):
        with contextlib.suppress(LaunchError):
            if _convert(text, source, flag.kind):
                given[flag.field] = source, text
    if NO_RUN.isdisjoint(given):
        for field in given.keys() & RESULT_FILES:
            earlier_runs.remove(*given[field])


def _salvage(arguments: Sequence[str], known: Sequence[Flag]) -> dict[str, str]:
    """The options of a wrong command line, up to the first word that may be the script."""
    typed: dict[str, str] = {}
    rest = list(arguments)
    while rest and rest[0] != "--" and "--wrap" not in typed:
        for length in (1, 2):
            with contextlib.suppress(LaunchError):
                values, command = normalise(rest[:length], known)
                if command and not command[0].isdigit():  # a number is a wrong option's value
                    return typed
                typed |= values
                break
        else:
            length = 1
        del rest[:length]
    return typed


def _given(typed: dict[str, str]) -> Iterator[tuple[Flag, str, str]]:
    """Each with the flag or variable that sets it, and the text."""
    for flag in flags(legacy=True):
        if flag.name in typed:
            yield flag, flag.name, typed[flag.name]
        elif variable := next(filter(os.getenv, flag.variables), None):
            yield flag, variable, os.environ[variable]


def _convert(text: str, source: str, kind: Any) -> Any:
    try:
        if kind is bool:  # torchrun takes any integer but zero for on
            return SWITCH_WORDS[text.lower()] if text.lower() in SWITCH_WORDS else bool(int(text))
        value = kind(text)
    except ValueError:
        raise LaunchError(f"{source} is {text!r}; give {WANTED[kind]}") from None
    # People type a row of nines for "no limit".
    return min(value, kind(LARGEST_NUMBER)) if kind in WANTED and value < math.inf else value


def _warn_of_misspelt_variables() -> None:
    known = [secret.VARIABLE, *(name for flag in flags() for name in flag.variables)]
    for name in os.environ:
        if name.startswith("SAFELAUNCH_") and name not in known:
            for close in difflib.get_close_matches(name, known, n=1, cutoff=0.9):
                say_now(warning(f"{name} has no effect; did you mean {close}?"))
