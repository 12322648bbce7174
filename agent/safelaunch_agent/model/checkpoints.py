"""What is seen of a script's checkpoints. Times are in ns from the head's start, by the files."""

from msgspec import Struct

SET_ASIDE = ".torn"  # the folder beside one that is incomplete, into which it is moved


class Torn(Struct, frozen=True):
    """A checkpoint that is incomplete: a file, or the folder of one step."""

    path: str  # with no symbolic link in it
    written: int
    cut_off: tuple[str, ...] = ()  # the names of its files that end early
    missing: tuple[str, ...] = ()
    has_earlier: bool = False  # a whole one of its kind lies beside it


class CheckpointsSeen(Struct, frozen=True):
    newest: int = 0  # the latest change to any; 0 if none has changed
    newest_whole: int = 0
    age: float | None = None  # of that one, in seconds
    torn: tuple[Torn, ...] = ()  # the newest first
