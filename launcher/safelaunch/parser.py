"""From the command line and the environment to `Options`."""

import difflib
import os
import re
from collections.abc import Sequence
from typing import Any

import typer
from typer.core import TyperCommand

from safelaunch import secret
from safelaunch.grammar import Flag, normalise
from safelaunch.options import HELP, NO_VALUE, Options
from safelaunch_agent.runtime.console import say_now
from safelaunch_agent.runtime.spec import LaunchError

# torchrun 2.13 has these beside the ones that it also reads as PET_ variables.
TORCHRUN_ONLY_ON_COMMAND_LINE = {"--logs-specs", "--numa-binding", "--use-env"}
NEWER_IN_TORCHRUN = {"--log-line-prefix-template"}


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
    """None if all that was asked for is the help, which has then been printed."""
    command = build_command()
    _warn_of_misspelt_variables(command)
    plain = [*_switches_set_by_number(command), *normalise(arguments, list_flags(command, legacy))]
    try:
        options = command.main(plain, prog_name="safelaunch", standalone_mode=False)
    except typer.BadParameter as error:
        name, variables = error.param.opts[0], _variables(error.param)  # type: ignore[union-attr]
        given = (each.partition("=") for each in plain[: plain.index("--")])
        typed = [value for flag, _, value in given if flag == name]
        source = name if typed else next((each for each in variables if os.getenv(each)), name)
        value = typed[-1] if typed else os.getenv(source)
        raise LaunchError(f"{source} is {value!r}; give {_wanted(error.param)}") from None
    return options if isinstance(options, Options) else None


def sources(arguments: Sequence[str], legacy: bool) -> dict[str, str]:
    """Where each option that is not at its default came from, by its field in `Options`."""
    command = build_command()
    plain = normalise(arguments, list_flags(command, legacy))
    typed = {each.partition("=")[0] for each in plain[: plain.index("--")]}
    found = {}
    for parameter in command.params:
        variables = [name for name in _variables(parameter) if os.getenv(name)]
        if parameter.opts[0] in typed or variables:
            found[parameter.name] = (
                "the command line" if parameter.opts[0] in typed else variables[0]
            )
    return found


def _wanted(parameter: Any) -> str:
    if parameter.is_flag:
        return "1 or 0"
    return "a number of seconds" if parameter.metavar == "S" else "a whole number"


def _warn_of_misspelt_variables(command: Any) -> None:
    known = [secret.VARIABLE, *(name for each in command.params for name in _variables(each))]
    for name in os.environ:
        if name.startswith("SAFELAUNCH_") and name not in known:
            for close in difflib.get_close_matches(name, known, n=1, cutoff=0.9):
                say_now(f"warning: {name} has no effect; did you mean {close}?")


def _variables(parameter: Any) -> list[str]:
    names = parameter.envvar or []
    return [names] if isinstance(names, str) else list(names)


def _switches_set_by_number(command: Any) -> list[str]:
    """torchrun takes any integer but zero for on, where typer would take only 1."""
    return [
        parameter.opts[0]
        for parameter in command.params
        for variable in _variables(parameter)
        if parameter.is_flag and re.fullmatch(r"-?0*[1-9]\d*", os.getenv(variable, ""))
    ]
