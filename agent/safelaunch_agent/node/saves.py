"""Holds a stop back from a rank that is saving, so that its signal tears no checkpoint.

Unless a rank has failed, it is held back from all ranks: a save may end in a barrier, and only then
be marked as the latest. After a failure that barrier could not complete anyway.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from safelaunch_agent.model.events import SaveSeen
from safelaunch_agent.model.instructions import LookForSave, NodeInstruction
from safelaunch_agent.model.places import SAVES
from safelaunch_agent.model.rank_state import RankState
from safelaunch_agent.model.stacks import ThreadStack, is_installed
from safelaunch_agent.model.timeouts import LAST_MOMENT, TIME_FOR_STACKS

BETWEEN_FILES = 1.0  # of one save, in a script whose stack does not show it


@dataclass(frozen=True)
class Save:
    seen_at: float
    files: tuple[str, ...]
    is_under_way: bool = True  # at the last look


class SaveWatch:
    """For one rank, from the moment at which it would be signalled."""

    def __init__(
        self,
        rank: RankState,
        threads: tuple[ThreadStack, ...],
        signal: int,
        emit: Callable[[NodeInstruction], None],
        now: float,
    ) -> None:
        self._look_again = LookForSave(rank.local_rank, signal, again=True)
        self._threads = threads
        self._emit = emit
        self.began = now
        self._has_looked = self._is_answered = False
        self.has_handler = False
        self.save: Save | None = None
        emit(LookForSave(rank.local_rank, signal))

    def hear(self, seen: SaveSeen, now: float) -> None:
        self._threads = seen.threads or self._threads  # one that holds the GIL stands where it did
        self._has_looked, self._is_answered, self.has_handler = True, True, seen.has_handler
        if seen.files or is_saving(self._threads):
            self.save = Save(now, seen.files or (self.save.files if self.save else ()))
        elif self.save:
            self.save = Save(self.save.seen_at, self.save.files, is_under_way=False)

    def is_unknown(self, now: float) -> bool:
        return not self._has_looked and now < self.began + TIME_FOR_STACKS

    def is_saving(self, now: float, until: float) -> bool:
        # A script that saves all the time may never rest so long. In the end, any gap will do.
        rest = BETWEEN_FILES if now < until - LAST_MOMENT else 0
        return self.save is not None and (self.save.is_under_way or now - self.save.seen_at < rest)

    def look_again(self) -> None:
        if self._is_answered:
            self._is_answered = False
            self._emit(self._look_again)


def is_saving(threads: Sequence[ThreadStack]) -> bool:
    """By its stacks, so also between two files and before the first.

    The script's own word counts only on the main thread: another may be a `save_loop`.
    """
    return any(
        SAVES.fullmatch(frame.function) and (index == 0 or is_installed(frame.file))
        for index, thread in enumerate(threads)
        for frame in (() if thread.died_of else thread.frames)
    )
