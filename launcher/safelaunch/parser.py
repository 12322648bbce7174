"""From the command line and the environment to `Options`."""

import difflib
import math
import os
from collections.abc import Sequence
from typing import Any, get_args, get_type_hints

import typer
from typer.core import TyperCommand

from safelaunch import secret
from safelaunch.grammar import Flag, normalise
from safelaunch.options import HELP, NO_VALUE, Options
from safelaunch_agent.runtime.console import say_now
from safelaunch_agent.runtime.spec import LARGEST_NUMBER, LaunchError

# torchrun 2.13 has these beside the ones that it also reads as PET_ variables.
TORCHRUN_ONLY_ON_COMMAND_LINE = {"--logs-specs", "--numa-binding", "--use-env"}
NEWER_IN_TORCHRUN = {"--log-line-prefix-template"}
SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Paths, and what is matched against output or put into it. All else travels as text.
ANY_BYTES = {
    *("secret_file", "report", "log_dir", "metrics_file", "log_line_prefix_template"),
    *("duplicate_stdout_filters", "duplicate_stderr_filters"),
}
WANTED = {bool: "1 or 0", int: "a whole number", float: "a number of seconds"}


class _Command(TyperCommand):
    def get_help_option(self, ctx: Any) -> Any:
        option: Any = super().get_help_option(ctx)
        option.metavar, option.rich_help_panel = NO_VALUE, HELP
        return option


def build_command() -> Any:
    app = typer.Typer(add_completion=False)
    app.command(cls=_Command)(Options)
    return typer.main.get_command(app)


def list_flags(command: Any, legacy: bool = False) -> list[Flag]:
    flags = [Flag("--help", takes_value=False, short="-h", has_priority=True)]
    for parameter in command.params:
        name, *short = parameter.opts
        if name.startswith("--") and (legacy or name != "--use-env"):
            from_torchrun = name in TORCHRUN_ONLY_ON_COMMAND_LINE or "PET_" in str(parameter.envvar)
            priority = from_torchrun and name not in NEWER_IN_TORCHRUN
            flags.append(Flag(name, not parameter.is_flag, next(iter(short), None), priority))
    return flags


def parse(arguments: Sequence[str], legacy: bool = False) -> Options | None:
    """None if all that was asked for is the help, which has then been printed.

    The values are converted here, as argparse would. typer does that through pydantic, which
    would cost every agent 10 MB and a tenth of a second.
    """
    command = build_command()
    _warn_of_misspelt_variables(command)
    typed, script = normalise(arguments, list_flags(command, legacy))
    if "--help" in typed:
        command.main(["--help"], prog_name="safelaunch", standalone_mode=False)
        return None
    types, values = get_type_hints(Options), {}
    for field, (source, text) in _given(command, typed).items():
        if field not in ANY_BYTES and os.fsencode(text).decode(errors="replace") != text:
            raise LaunchError(f"{source} is {text!r}, which is no UTF-8; type it again")
        values[field] = _convert(text, source, types[field])
    return Options(script or None, **values)


def sources(arguments: Sequence[str], legacy: bool) -> dict[str, str]:
    """Where each option that is not at its default came from, by its field in `Options`."""
    command = build_command()
    typed, _ = normalise(arguments, list_flags(command, legacy))
    return {
        field: "the command line" if source in typed else source
        for field, (source, _) in _given(command, typed).items()
    }


def _given(command: Any, typed: dict[str, str]) -> dict[str, tuple[str, str]]:
    """By field: the flag or variable that sets it, and the text."""
    given = {}
    for parameter in command.params:
        if (flag := parameter.opts[0]) in typed:
            given[parameter.name] = flag, typed[flag]
        elif variable := next(filter(os.getenv, _variables(parameter)), None):
            given[parameter.name] = variable, os.environ[variable]
    return given


def _convert(text: str, source: str, hint: Any) -> Any:
    kind, *_ = get_args(hint) or [hint]
    try:
        if kind is bool:  # torchrun takes any integer but zero for on
            return SWITCH_WORDS[text.lower()] if text.lower() in SWITCH_WORDS else bool(int(text))
        value = kind(text)
    except ValueError:
        raise LaunchError(f"{source} is {text!r}; give {WANTED[kind]}") from None
    # People type a row of nines for "no limit".
    return min(value, kind(LARGEST_NUMBER)) if kind in WANTED and value < math.inf else value


def _warn_of_misspelt_variables(command: Any) -> None:
    known = [secret.VARIABLE, *(name for each in command.params for name in _variables(each))]
    for name in os.environ:
        if name.startswith("SAFELAUNCH_") and name not in known:
            for close in difflib.get_close_matches(name, known, n=1, cutoff=0.9):
                say_now(f"warning: {name} has no effect; did you mean {close}?")


def _variables(parameter: Any) -> list[str]:
    names = parameter.envvar or []
    return [names] if isinstance(names, str) else list(names)
