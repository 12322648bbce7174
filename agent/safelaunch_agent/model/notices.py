"""A line for the user. How grave it is travels beside the text, so that nobody reads it off."""

import enum
from collections.abc import Callable

from msgspec import Struct


class Level(enum.Enum):
    """Each with the label that goes before the text."""

    NOTE = ""
    WARNING = "warning: "
    STOPPED = "stopped: "
    ERROR = "error: "
    ROOT_CAUSE = "root cause: "


class Say(Struct, frozen=True):
    text: str
    level: Level = Level.NOTE

    def __str__(self) -> str:
        return self.level.value + self.text


Sayer = Callable[[Say | str], None]  # a bare text is a note


def warning(text: str) -> Say:
    return Say(text, Level.WARNING)


def error_notice(error: Exception) -> Say:
    return Say(str(error), Level.ERROR)
