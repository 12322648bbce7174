"""torchrun's command-line grammar, which is argparse's.

argparse itself was rejected: there an option of ours would take away the prefixes that it shares
with one of torchrun's, and `--` means different things in different Pythons. typer knows no
prefixes at all.
"""

import difflib
import re
from collections.abc import Iterable, Sequence

from safelaunch.cli.options import Flag
from safelaunch_agent.model.launch_error import LaunchError

NEGATIVE_NUMBER = re.compile(r"-\d+|-\d*\.\d+")


def normalise(arguments: Sequence[str], flags: Sequence[Flag]) -> tuple[dict[str, str], list[str]]:
    """The values by each flag's full name, with "1" for a switch; and the script's command."""
    rest, values = list(arguments), {}
    while rest and rest[0] != "--" and "--wrap" not in values and _is_option(rest[0], flags):
        token = rest.pop(0)
        given = [_read_long(token, flags)] if token[1] == "-" else _read_shorts(token, flags)
        for flag, value in given:
            if flag.takes_value and value is None:
                if not rest or (_is_option(rest[0], flags) and flag.name != "--srun-args"):
                    raise LaunchError(f"{flag.name} needs a value; see --help")
                value = rest.pop(0)
            if not flag.takes_value and value is not None:
                raise LaunchError(f"{flag.name} takes no value; leave out '={value}'")
            values[flag.name] = "1" if value is None else value
    if "--" in rest[: 1 if "--wrap" in values else 2]:  # just before the script, or else after it
        rest.remove("--")
    return values, rest


def _is_option(token: str, flags: Sequence[Flag]) -> bool:
    if len(token) < 2 or token[0] != "-" or NEGATIVE_NUMBER.fullmatch(token):
        return False
    known = _fitting(token.partition("=")[0], flags) or any(
        f.declared.short == token[:2] for f in flags
    )
    return " " not in token or bool(known)


def _fitting(prefix: str, flags: Iterable[Flag]) -> list[Flag]:
    return [flag for flag in flags if any(each.startswith(prefix) for each in flag.spellings)]


def _read_long(token: str, flags: Sequence[Flag]) -> tuple[Flag, str | None]:
    name, equals, value = token.partition("=")
    fits = [flag for flag in flags if name in flag.spellings] or _fitting(name, flags)
    fits = _as_torchrun_reads(fits) or fits
    if len(fits) > 1:
        raise LaunchError(
            f"{name} could be {' or '.join(flag.name for flag in fits)}; spell it out"
        )
    if not fits:
        close = difflib.get_close_matches(name, [flag.name for flag in flags], n=1)
        mend = f"did you mean {close[0]}?" if close else "the script's own go after the script"
        raise LaunchError(f"there is no option {name}; {mend}")
    return fits[0], value if equals else None


def _as_torchrun_reads(fits: Sequence[Flag]) -> list[Flag]:
    """The one option that a prefix means in some release of torchrun; else none."""
    first = min(filter(None, (flag.declared.in_torchrun_since for flag in fits)), default=None)
    earliest = [flag for flag in fits if first and flag.declared.in_torchrun_since == first]
    return earliest if len(earliest) == 1 else []


def _read_shorts(token: str, flags: Sequence[Flag]) -> list[tuple[Flag, str | None]]:
    """`-t3`, `-t=3` and `-mr3`."""
    flag = next((flag for flag in flags if flag.declared.short == token[:2]), None)
    if flag is None:
        raise LaunchError(f"there is no option {token[:2]}; the script's own go after the script")
    tail = token[2:]
    if flag.takes_value or not tail:
        return [(flag, tail.removeprefix("=") if tail else None)]
    return [(flag, None), *_read_shorts("-" + tail.removeprefix("="), flags)]
