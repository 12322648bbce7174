"""Calls a function that needs torch in a helper, since the agent never imports it."""

import importlib
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.system import helpers
from safelaunch_agent.system.helpers import Helper

Result = TypeVar("Result")


class Call(Struct):
    module: str
    function: str
    arguments: list[Any]


def call(function: Callable[..., Result], *arguments: object) -> Result:
    """Blocks. The function's annotations say how its arguments and its result travel."""
    request = Call(function.__module__, function.__name__, list(arguments))
    with tempfile.TemporaryFile() as stderr:
        helper: Helper[Result] = Helper(
            helpers.python_command(__name__),
            request,
            function.__annotations__["return"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr.fileno(),
        )
        try:
            return helper.link.receive()
        except EOFError:
            helper.wait()
            stderr.seek(0)
            last_line = stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            what = function.__name__.replace("_", " ").strip()
            raise LaunchError(f"torch failed at {what}: {last_line}") from None
        except KeyboardInterrupt:
            helper.kill()
            raise
        finally:
            helper.link.hang_up()
            helper.wait()


def main() -> None:
    request, link = helpers.connect(Call, None, die_with_parent=True)
    warnings.simplefilter("ignore")
    function = getattr(importlib.import_module(request.module), request.function)
    types = function.__annotations__.values()
    link.send(function(*map(msgspec.convert, request.arguments, types)))
