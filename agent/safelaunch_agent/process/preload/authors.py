"""Whose import is doing something, and the refusal of it.

Libraries read the clock and name their sessions at import, torch among them, and no result hangs
on it. The user's own module may do anything with such a value, so it is held to more. That costs
little, since the libraries are the slow part, and can be preloaded without it.
"""

import sys
from types import FrameType

from safelaunch_agent.model.stacks import is_installed

CHECKOUTS = ("torch", "safelaunch_agent")


class Unshareable(BaseException):
    """What an import does that ranks cannot share. It is no `Exception`, which many would catch."""


def own_line() -> str | None:
    """The line at the top level of the user's module that is running, unless that only imports."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_import_system(frame):
        if frame.f_code.co_name == "<module>" and (file := frame.f_globals.get("__file__")):
            return f"{file}:{frame.f_lineno}" if is_own(frame) else None
        frame = frame.f_back
    return None


def is_own(frame: FrameType) -> bool:
    return is_own_file(str(frame.f_globals.get("__file__", frame.f_code.co_filename)))


def is_own_file(file: str) -> bool:
    if is_installed(file):
        return False
    # These two are no more the user's where they are installed as editable.
    packages = (getattr(sys.modules.get(name), "__path__", ()) for name in CHECKOUTS)
    return not any(file.startswith(f"{folder}/") for folders in packages for folder in folders)


def is_import_system(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith("<frozen importlib.")


class Objections:
    """Stops an import at the deed, before it can act on a wrong value."""

    def __init__(self) -> None:
        self.first: str | None = None  # it stands even if the module catches the exception

    def to(self, deed: str, line: str | None) -> None:
        self.first = self.first or (f"{deed} at {line}" if line else deed)
        raise Unshareable(self.first)

    def to_own(self, deed: str) -> None:
        if line := own_line():
            self.to(deed, line)
