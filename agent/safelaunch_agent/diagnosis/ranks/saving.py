"""Tells from a rank's stacks that it is saving, also between two files and before the first."""

from collections.abc import Sequence

from safelaunch_agent.model.places import SAVES
from safelaunch_agent.model.stacks import ThreadStack, is_installed


def is_saving(threads: Sequence[ThreadStack]) -> bool:
    """The script's own word counts only on the main thread: another may be a `save_loop`."""
    return any(
        SAVES.fullmatch(frame.function) and (index == 0 or is_installed(frame.file))
        for index, thread in enumerate(threads)
        for frame in (() if thread.died_of else thread.frames)
    )
