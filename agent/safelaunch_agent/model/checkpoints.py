"""What is seen of a script's checkpoints. Times are in ns from the head's start, by the files."""

from msgspec import Struct

SHARDS_INDEX = ".metadata"  # torch's distributed checkpoint writes it last
SET_ASIDE = ".torn"  # the folder beside one that is incomplete, into which it is moved


class Torn(Struct, frozen=True):
    """A checkpoint that is incomplete: a file, or the folder of one step."""

    path: str  # with no symbolic link in it
    written: int
    age: float
    cut_off: tuple[str, ...] = ()  # the names of its files that end early
    missing: tuple[str, ...] = ()
    has_earlier: bool = False  # a whole one of an earlier step lies beside it
    companions: tuple[str, ...] = ()  # other files of its step, as `model_2.pt` for `optim_2.pt`
    pointer: str = ""  # a link or a file such as `latest` that names it; or itself, if it is one
    last_whole: str = ""  # the name of the newest whole one beside it

    @property
    def can_be_set_aside(self) -> bool:
        """A script that then finds nothing to resume from may silently train from step 0."""
        return self.has_earlier and not self.pointer

    @property
    def is_certain(self) -> bool:
        """That an earlier step has more files may have other reasons, such as a `best.pt`."""
        return bool(self.cut_off) or SHARDS_INDEX in self.missing


class CheckpointsSeen(Struct, frozen=True):
    newest: int = 0  # the latest change to any; 0 if none has changed
    newest_whole: int = 0
    age: float | None = None  # of that one, in seconds
    torn: tuple[Torn, ...] = ()  # the newest first
    is_partial: bool = False  # the time for the search has run out


class ErrorsPaths(Struct, frozen=True):
    """Which files an error is about. None has a symbolic link in it."""

    loading: tuple[str, ...] = ()  # a call that has failed was given them to read
    named: tuple[str, ...] = ()  # in its message
    saving: tuple[str, ...] = ()  # a call that has failed was given them to write
