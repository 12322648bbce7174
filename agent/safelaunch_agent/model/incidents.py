"""What can go wrong in a job, and the verdict that it leads to."""

import enum

from msgspec import Struct

from safelaunch_agent.model.stacks import Frame, describe_frames
from safelaunch_agent.model.wording import numbered, signal_name

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2
EXIT_DO_NOT_RESTART, EXIT_BAD_NODE = 93, 94  # a script's, and only under --recover
FRAMES_SHOWN = 6


class Cause(enum.Enum):
    BAD_INPUT = "bad input"
    SIGNAL = "signal"  # an agent was told to stop
    JOIN_TIMEOUT = "join timeout"
    NODE_JOINED = "node joined"
    NODE_LEFT = "node left"
    RESTART_REQUESTED = "restart requested"
    NODE_LOST = "node lost"
    STORE_DIED = "store died"
    RANK_FAILED = "rank failed"
    OUT_OF_MEMORY = "out of memory"
    HANG = "hang"
    NODE_BROKEN = "node broken"  # it cannot run ranks again
    TIMED_OUT = "timed out"  # torch gave up a wait for other ranks
    LEFT_EARLY = "left early"  # a rank closed its connections; no failure unless a peer then fails
    MAY_HAVE_LEFT_EARLY = "may have left early"  # likewise, during a wait that names no peer
    FAILED_WHILE_STOPPING = "failed while stopping"
    LOST_PEER = "lost peer"  # a rank failed because another had gone


class Incident(Struct, frozen=True):
    cause: Cause
    host: str
    what: str
    exit_code: int = EXIT_FAILURE
    rank: int | None = None
    suspects: tuple[int, ...] = ()  # where the evidence singles out no rank
    frames: tuple[Frame, ...] = ()  # the user's
    details: tuple[str, ...] = ()
    affected: str = ""
    advice: str = ""

    def __str__(self) -> str:
        ranks = self.suspects if self.rank is None else [self.rank]
        where = f"{numbered('rank', ranks)} on {self.host}" if ranks else self.host
        return f"{where}: {self.what}"

    def in_full(self) -> str:
        lines = [str(self), *describe_frames(self.frames[-FRAMES_SHOWN:], "    ")]
        lines += [f"  {detail}" for detail in self.details]
        lines += [f"  affected: {self.affected}"] if self.affected else []
        lines += [f"  try: {self.advice}"] if self.advice else []
        return "\n".join(lines)


def stop_request(host: str, number: int, by_ctl: bool) -> Incident:
    how = "safelaunch-ctl sent" if by_ctl else "the agent received"
    return Incident(Cause.SIGNAL, host, f"{how} {signal_name(number)}", 128 + number)


class Verdict(Struct, frozen=True):
    """How the job ended. Without a root cause, it succeeded."""

    root_cause: Incident | None = None
    after_warning: bool = False  # the ranks ended well, because they had been warned
    wants_requeue: bool = False  # --recover needs other nodes

    @property
    def outcome(self) -> str:
        if self.root_cause is None:
            return "succeeded"
        return "stopped" if self.root_cause.cause is Cause.SIGNAL else "failed"

    @property
    def exit_code(self) -> int:
        return self.root_cause.exit_code if self.root_cause else 0

    def is_worth_saying(self, head_shares_console: bool) -> bool:
        """A success is silent, and for a stop that was asked for, the head's line is enough."""
        cause = self.root_cause
        return cause is not None and not (cause.cause is Cause.SIGNAL and head_shares_console)

    def describe(self) -> str:
        if self.root_cause is None:
            return "the job succeeded"
        labels = {Cause.BAD_INPUT: "error", Cause.SIGNAL: "stopped"}
        return f"{labels.get(self.root_cause.cause, 'root cause')}: {self.root_cause.in_full()}"
