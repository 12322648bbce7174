"""A line for the user. How grave it is travels beside the text, so that nobody reads it off."""

import enum
from collections.abc import Callable

from msgspec import Struct

FIRST_NOTICE = 10.0
LONGEST_GAP = 600.0


class Level(enum.Enum):
    """Each with the label that goes before the text."""

    NOTE = ""
    WARNING = "warning: "
    SLOW = "slow: "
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


class Reminder:
    """Keeps a wait from being silent: it is due after ten seconds, and then at gaps that double."""

    def __init__(self, now: float) -> None:
        self.since = now
        self._gap = FIRST_NOTICE
        self._next = now + self._gap

    def due(self, now: float) -> bool:
        if now < self._next:
            return False
        self._gap = min(2 * self._gap, LONGEST_GAP)
        self._next = now + self._gap
        return True
