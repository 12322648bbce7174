"""What can go wrong in a job, and the verdict that it leads to."""

import enum
from collections.abc import Callable, Sequence

from msgspec import Struct

from safelaunch_agent.protocol.wording import signal_name

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2


class Cause(enum.Enum):
    BAD_INPUT = "bad input"
    SIGNAL = "signal"  # an agent was told to stop
    JOIN_TIMEOUT = "join timeout"
    NODE_JOINED = "node joined"
    NODE_LEFT = "node left"
    NODE_LOST = "node lost"
    STORE_DIED = "store died"
    RANK_FAILED = "rank failed"
    NODE_BROKEN = "node broken"  # it cannot run ranks again
    LEFT_EARLY = "left early"  # a rank closed its connections; no failure unless a peer then fails
    FAILED_WHILE_STOPPING = "failed while stopping"
    LOST_PEER = "lost peer"  # a rank failed because another had gone


class Incident(Struct, frozen=True):
    cause: Cause
    host: str
    what: str
    exit_code: int = EXIT_FAILURE
    rank: int | None = None

    def __str__(self) -> str:
        where = self.host if self.rank is None else f"rank {self.rank} on {self.host}"
        return f"{where}: {self.what}"


def stop_request(host: str, number: int) -> Incident:
    return Incident(Cause.SIGNAL, host, f"the agent received {signal_name(number)}", 128 + number)


class Verdict(Struct, frozen=True):
    """How the job ended. Without a root cause, it succeeded."""

    root_cause: Incident | None = None

    @property
    def exit_code(self) -> int:
        return self.root_cause.exit_code if self.root_cause else 0

    def describe(self) -> str:
        if self.root_cause is None:
            return "the job succeeded"
        labels = {Cause.BAD_INPUT: "error", Cause.SIGNAL: "stopped"}
        return f"{labels.get(self.root_cause.cause, 'root cause')}: {self.root_cause}"


# Picks the root cause among incidents, which are given in the order in which they became known.
Blame = Callable[[Sequence[Incident]], Incident | None]
