"""Stands in front of a function of `os`."""

import functools
import os
from collections.abc import Callable
from typing import Any


def wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original function first."""
    original = getattr(os, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    wrapped.__module__ = "os"  # where pickle will look for it
    setattr(os, name, wrapped)
