"""All that an agent knows about one of its ranks."""

import signal
from dataclasses import dataclass, field

from safelaunch_agent.protocol.incidents import Cause, Incident
from safelaunch_agent.protocol.messages import Hold
from safelaunch_agent.protocol.rank_messages import Evidence, ScriptError
from safelaunch_agent.protocol.wording import describe_end, exit_code


@dataclass
class RankState:
    local_rank: int
    rank: int
    host: str
    alive: bool = True
    returncode: int | None = None
    status: int | None = None  # the script's own, once it has returned
    error: ScriptError | None = None

    barrier: int = 0
    waiting_since: float | None = None
    destroying: bool = False  # inside the script's own call, at the barrier or past it
    exiting: bool = False
    finalizing: bool = False
    evidence: Evidence = field(default_factory=Evidence)
    left_early: str | None = None
    left_at: float = 0.0

    hold: Hold = Hold.WORKING  # until a look shows otherwise
    inert: bool = False
    holders_shown: bool = False
    dismissals: int = 0

    stopped_since: float | None = None
    uninterruptible_since: float | None = None
    signals_sent: set[int] = field(default_factory=set)
    convicted: Incident | None = None  # a failure that the agent found, not the rank

    @property
    def waiting(self) -> bool:
        return self.waiting_since is not None

    @property
    def lingering(self) -> bool:
        """Nothing of the script is left to run but its ending, and we are not what holds it."""
        return self.alive and not self.waiting and (self.status is not None or self.destroying)

    def convict(self, what: str, cause: Cause = Cause.RANK_FAILED) -> None:
        self.convicted = self.convicted or Incident(cause, self.host, what, rank=self.rank)

    def incident(self) -> Incident | None:
        if self.convicted:
            return self.convicted
        returncode = self._own_returncode()
        if not returncode:
            if self.left_early:
                return Incident(Cause.LEFT_EARLY, self.host, self.left_early, rank=self.rank)
            return None
        if self.error and self.error.lost_peer:
            cause = Cause.LOST_PEER
        elif self.signals_sent - {signal.SIGKILL}:
            cause = Cause.FAILED_WHILE_STOPPING
        else:
            cause = Cause.RANK_FAILED
        what = self.error.text if self.error else describe_end(returncode)
        return Incident(cause, self.host, what, exit_code(returncode), self.rank)

    def _own_returncode(self) -> int | None:
        """The process's code, unless we had a hand in it: then the script's."""
        ended_by_us = self.dismissals or -(self.returncode or 0) in self.signals_sent
        return self.status if ended_by_us or not self.returncode else self.returncode
