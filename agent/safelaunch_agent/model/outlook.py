"""What may yet come of a rank whose script has ended."""

import enum

from msgspec import Struct

from safelaunch_agent.model.stacks import Frame


class Hold(enum.IntEnum):
    """What keeps a finished script's process alive. The liveliest part counts."""

    NOTHING = 0
    BLOCKED = 1  # nothing that may hold results could ever run again
    WAKEABLE = 2  # by a timer, or from outside
    WORKING = 3  # or waiting for us


class Outlook(Struct, frozen=True):
    hold: Hold = Hold.WORKING  # until a look shows otherwise
    inert: bool = False  # no Python thread could ever run again, not even a progress bar's
    # If it is wakeable:
    asleep_for: float = 0.0  # until the last of its present sleeps runs out
    waiter: str = ""  # the thread or child that is likeliest to wake, in words
    frames: tuple[Frame, ...] = ()  # the user's, of that one
    details: tuple[str, ...] = ()
