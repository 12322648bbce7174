"""Carries the bootstrap over into the program that a rank replaces itself with."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from safelaunch_agent import bootstrap_variables
from safelaunch_agent.protocol.rank_messages import RankConfig
from safelaunch_agent.rank.link import Link


def install(config: RankConfig, link: Link) -> None:
    """All of `os.exec*` go through these two."""
    config = replace(config, console_fd=None)  # the exec closes it

    def added_to(environment: Mapping[str, str]) -> dict[str, str]:
        if link.inherited:
            return {}
        return bootstrap_variables.for_rank(config, environment.get("PYTHONPATH"))

    def execv(original: Callable[..., Any], *args: Any) -> Any:
        with contextlib.ExitStack() as if_it_fails:
            for name, value in added_to(os.environ).items():
                os.putenv(name, value)
                if_it_fails.callback(_restore, name)
            return original(*args)

    def execve(original: Callable[..., Any], path: Any, argv: Any, env: Mapping[Any, Any]) -> Any:
        as_text = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
        return original(path, argv, as_text | added_to(as_text))

    _wrap("execv", execv)
    _wrap("execve", execve)


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(os, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    wrapped.__module__ = "os"  # where pickle will look for it
    setattr(os, name, wrapped)


def _restore(name: str) -> None:
    if name in os.environ:
        os.putenv(name, os.environ[name])
    else:
        os.unsetenv(name)
