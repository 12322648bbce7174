"""Finds which files an exception is about: one may be a torn checkpoint, or on a full disk.

Such an error seldom names the file, but the call that loads or saves it was given it.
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
from safelaunch_agent.model.patterns import lazy
from safelaunch_agent.model.wording import printable
from safelaunch_agent.rank.evidence import live_frames
from safelaunch_agent.rank.evidence.stacks import exception_text

MOST_PATHS, LONGEST_TEXT = 32, 2000
LOADS = lazy(r"_*((pl|safe)_)?(load|resume|restore|read)(_\w+)?")
WRITES = lazy(r"_*(async_)?(savez?|write|dump|serialize)(_\w+)?")
FILES = (io.BufferedReader, io.BufferedWriter, io.TextIOWrapper, io.FileIO)
# Of a traceback that a message quotes. The error is not about that source file.
FRAME = lazy(r'(?m)^  File ".*", line \d+.*\n(    .*\n)*')
WORDS = lazy(r"""(?<!\w)'([^']+)'|"([^"]+)"|(\S*[^\s.,:;)])""")


def find(errors: Sequence[BaseException]) -> ErrorsPaths:
    text = "\n".join(FRAME.sub("", exception_text(each))[:LONGEST_TEXT] for each in errors)
    given = [each for error in errors for each in _arguments_of(LOADS, error)]
    written = [each for error in errors for each in _arguments_of(WRITES, error)]
    words = (
        *map("".join, WORDS.findall(text)),
        *(each for each in given if each in text and os.path.exists(each)),
    )
    return ErrorsPaths(
        _resolved(filter(os.path.exists, given)),
        _resolved(each for each in words if "/" in each or os.path.exists(each)),
        _resolved(each for each in written[::-1] if _may_be_written(each)),
    )


def _may_be_written(path: str) -> bool:
    """A writer may have removed its file, or never have got to make it."""
    return os.path.exists(path) or os.path.isdir(os.path.dirname(path))


def _arguments_of(functions: re.Pattern[str], error: BaseException) -> Iterator[str]:
    """Those in the functions' frames, and on the lines that call one, which may be native code."""
    for frame, number in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        line = linecache.getline(code.co_filename, number or 0)
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        names = arguments if functions.fullmatch(code.co_name) else ()
        is_call = any(map(functions.fullmatch, re.findall(r"(\w+)\(", line)))
        for name in (*names, *re.findall(r"\w+", line)):
            value = live_frames.variables_of(frame).get(name)
            is_open = type(value) in FILES and _is_for_writing(value) == (functions is WRITES)
            if (name in names or is_call or is_open) and (path := _as_path(value)):
                yield path


def _is_for_writing(file: Any) -> bool:
    return "r" not in getattr(file, "mode", "r")


def _as_path(value: Any) -> str:
    """By its exact type, so that no code of the script's runs."""
    with contextlib.suppress(ValueError, AttributeError, TypeError):
        if type(value) in FILES:
            value = value.name
        elif type(value).__module__.startswith("torch.distributed.checkpoint"):
            value = vars(value).get("path")  # a reader's or a writer's
        if type(value) is str or type(value).__name__ == "PosixPath":
            return str(value)
    return ""


def _resolved(paths: Iterable[str]) -> tuple[str, ...]:
    found = []
    for path in islice(dict.fromkeys(paths), MOST_PATHS):
        with contextlib.suppress(OSError, ValueError):
            found.append(printable(os.path.realpath(path)))
    return tuple(found)
