"""Regular expressions for modules that every rank loads, most of which only a failure needs."""

import re
from typing import cast

_compile = re.compile  # the script may have patched it by then


class _Lazy:
    def __init__(self, pattern: str, flags: int) -> None:
        self.pattern, self.flags = pattern, flags

    def __getattr__(self, name: str) -> object:
        setattr(self, name, value := getattr(_compile(self.pattern, self.flags), name))
        return value


def lazy(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """It is compiled on first use."""
    return cast("re.Pattern[str]", _Lazy(pattern, flags))
