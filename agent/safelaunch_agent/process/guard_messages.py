"""What an agent and its guard tell each other."""

from msgspec import Struct

PRELOAD_VARIABLE = "_SAFELAUNCH_PRELOAD"  # it makes the script's command serve as the guard


class Spawn(Struct, tag=True):
    """Comes with two descriptors: the rank's stdout and stderr."""

    argv: list[bytes]
    environment: dict[bytes, bytes]  # on top of the guard's own
    cpus: frozenset[int] | None
    shares_console: bool
    fresh: bool  # even under `--preload`
    begins_attempt: bool
    is_restart: bool  # the script may have run before, if only on other nodes
    descriptor_limit: int
    script_arguments: int  # how many of `argv`, from its end, are the script's own


class ForkStore(Struct, tag=True):
    """Comes with two descriptors: the store's listener and its lifeline."""

    patience: float


class GuardConfig(Struct):
    console_fd: int
    lifeline_fd: int
    keep_descendants: bool
    folders: list[bytes]
    preload: tuple[str, ...]


class HeadAddress(Struct, tag=True):
    """Whom to tell if the agent dies."""

    head: tuple[str, int]
    node_id: str
    keys: tuple[bytes, bytes]  # the head's public one, and the node's own


class StillHere(Struct, tag=True):
    """For the `GuardsLease`."""

    clock: float
    confirmed: float
    length: float | None


class CleanExit(Struct, tag=True):
    """The agent has cleaned up by itself."""


class Spawned(Struct, tag=True):
    pid: int | None
    error: str = ""


class Loaded(Struct, tag=True):
    """The modules of `--preload` are imported, unless there is an `error`."""

    error: str = ""


class NotForked(Struct, tag=True):
    """A fork would not have got what its own import gives it."""

    reason: str


class Exited(Struct, tag=True):
    pid: int
    returncode: int


class Childless(Struct, tag=True):
    pass


class LeaseEnded(Struct, tag=True):
    """And the ranks have been killed for it."""


class GotSignal(Struct, tag=True):
    number: int


GuardRequest = Spawn | ForkStore | HeadAddress | StillHere | CleanExit
GuardNotice = Loaded | NotForked | Spawned | Exited | Childless | GotSignal | LeaseEnded
