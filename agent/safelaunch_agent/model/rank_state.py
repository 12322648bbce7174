"""All that an agent knows about one of its ranks."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from safelaunch_agent.model.events import RankExited
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.outlook import Outlook
from safelaunch_agent.model.rank_messages import Evidence, ScriptError, UnusualInit
from safelaunch_agent.model.rank_progress import RankProgress


@dataclass
class RankState:
    local_rank: int
    rank: int
    host: str
    progress: RankProgress
    moments: dict[str, float] = field(default_factory=dict)
    alive: bool = True
    exit: RankExited = field(default_factory=lambda: RankExited(0, None))
    status: int | None = None  # the script's own, once it has returned
    error: ScriptError | None = None
    last_progress: float | None = None  # before the stop began
    broken_wait: ScriptError | None = None  # one of torch's, which the script may yet survive

    in_group: bool = False  # the Python that speaks for it, from its init to its destroy
    unusual_init: UnusualInit | None = None  # until it is known to have worked
    barrier: int = 0
    arrived: bool = False  # at any barrier
    waiting_since: float | None = None
    destroying: bool = False  # inside the script's own call, at the barrier or past it
    pending: bool = False  # it is at the barrier, and its destroy would wait for its GPU
    destroy_waits: bool = False  # likewise, but it stays so past the barrier
    exiting: bool = False
    finalizing: bool = False
    evidence: Evidence = field(default_factory=Evidence)
    at_last_barrier: Evidence = field(default_factory=Evidence)  # its counts are final
    last_gpu_wait: Evidence | None = None  # NCCL's watchdog ends the wait before the process
    left_early: str | None = None
    left_at: float = 0.0
    left_on_a_guess: bool = False

    outlook: Outlook = field(default_factory=Outlook)
    asleep_until: float = 0.0
    holders_shown: bool = False
    dismissals: int = 0
    cut: Incident | None = None  # it was dismissed while it might still have done work

    asks_for_stop: bool = False
    calls_made: int | None = None
    warned: bool = False
    heeds_warning: bool = True  # as far as we know

    stopped_since: float | None = None
    uninterruptible_since: float | None = None
    traced: bool = False
    signals_sent: set[int] = field(default_factory=set)
    failure_found: Incident | None = None  # a failure that the agent found, not the rank
    spared_for: str = ""  # the last one that was only warned of

    @property
    def waiting(self) -> bool:
        return self.waiting_since is not None

    @property
    def lingering(self) -> bool:
        """Nothing of the script is left to run but its ending, and we are not what holds it."""
        return self.alive and not self.waiting and (self.status is not None or self.destroying)

    def fail(self, what: str, cause: Cause = Cause.RANK_FAILED, advice: str = "") -> None:
        found = Incident(cause, self.host, what, rank=self.rank, advice=advice)
        self.failure_found = self.failure_found or found

    def leave_early(self, what: str, now: float, on_a_guess: bool = False) -> None:
        self.left_early, self.left_at, self.left_on_a_guess = what, now, on_a_guess


def living(ranks: Iterable[RankState]) -> list[RankState]:
    return [rank for rank in ranks if rank.alive]
