"""Finds which files an exception is about, so that the head can tell if one is a torn checkpoint.

An error about a damaged file seldom names it, but the call that loads it was given it.
"""

import contextlib
import io
import linecache
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from safelaunch_agent.model.checkpoints import ErrorsPaths
from safelaunch_agent.model.wording import printable
from safelaunch_agent.rank.evidence.stacks import exception_text

MOST_PATHS, LONGEST_TEXT = 32, 2000
LOADS = re.compile(r"_*((pl|safe)_)?(load|resume|restore|read)(_\w+)?")
FILES = (io.BufferedReader, io.TextIOWrapper, io.FileIO)
WORDS = re.compile(r"""(?<!\w)'([^']+)'|"([^"]+)"|(\S*[^\s.,:;)])""")


def find(errors: Sequence[BaseException]) -> ErrorsPaths:
    text = "\n".join(exception_text(each)[:LONGEST_TEXT] for each in errors)
    given = [each for error in errors for each in _arguments_of_loads(error)]
    words = (*map("".join, WORDS.findall(text)), *(each for each in given if each in text))
    return ErrorsPaths(
        _resolved(given), _resolved(e for e in words if "/" in e or os.path.exists(e))
    )


def _arguments_of_loads(error: BaseException) -> Iterator[str]:
    """Those in the frames of loaders, and on the lines that call one, which may be native code."""
    for frame, number in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        line = linecache.getline(code.co_filename, number or 0)
        names = code.co_varnames[: code.co_argcount] if LOADS.fullmatch(code.co_name) else ()
        is_call = any(map(LOADS.fullmatch, re.findall(r"(\w+)\(", line)))
        for name in (*names, *re.findall(r"\w+", line)):
            value = frame.f_locals.get(name)
            is_read = name in names or is_call or type(value) in FILES
            if is_read and (path := _as_path(value)) and os.path.exists(path):
                yield path


def _as_path(value: Any) -> str:
    """By its exact type, so that no code of the script's runs."""
    with contextlib.suppress(ValueError, AttributeError):
        if type(value) in FILES:
            value = value.name
        if type(value) is str or type(value).__name__ == "PosixPath":
            return str(value)
    return ""


def _resolved(paths: Iterable[str]) -> tuple[str, ...]:
    found = []
    for path in islice(dict.fromkeys(paths), MOST_PATHS):
        with contextlib.suppress(OSError, ValueError):
            found.append(printable(os.path.realpath(path)))
    return tuple(found)
