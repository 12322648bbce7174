"""The parts of a `RankState`. Each follows one matter, and alone writes its fields."""

import signal
from dataclasses import dataclass, field

from safelaunch_agent.model.events import RankSeen
from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.messages import LimitWarning
from safelaunch_agent.model.rank_messages import Arrived, Evidence, ScriptError


@dataclass
class AtBarrier:
    """Where the rank stands between its last collective and the end of its destroy."""

    number: int = 0  # of the last barrier that it has reached, or will never come to
    has_arrived: bool = False  # at any
    waiting_since: float | None = None
    exiting: bool = False
    destroying: bool = False  # inside the script's own call, at the barrier or past it
    pending: bool = False  # it is at the barrier, and its destroy would wait for its GPU
    destroy_waits: bool = False  # likewise, but it stays so past the barrier

    @property
    def waiting(self) -> bool:
        return self.waiting_since is not None

    def arrive(self, arrived: Arrived, wrapped: bool, now: float) -> None:
        self.number, self.waiting_since = max(self.number, arrived.barrier), now
        self.has_arrived = True
        self.exiting = arrived.exiting and not wrapped
        self.destroying = not arrived.exiting and not wrapped
        self.pending = self.destroy_waits = arrived.pending is not None

    def skip(self, barriers: int) -> None:
        self.number = max(self.number, barriers)
        self.leave()

    def leave(self) -> None:
        self.waiting_since, self.pending = None, False

    def note_gpu_done(self) -> None:
        self.pending = self.destroy_waits = False

    def note_destroyed(self) -> None:
        self.destroying, self.destroy_waits, self.waiting_since = False, False, None

    def note_next_python(self) -> None:
        self.destroy_waits = False


@dataclass
class WaitEvidence:
    """What the rank has said of its waits."""

    latest: Evidence = field(default_factory=Evidence)
    at_last_barrier: Evidence = field(default_factory=Evidence)  # its counts are final
    last_on_gpu: Evidence | None = None  # NCCL's watchdog ends the wait before the process
    broken: ScriptError | None = None  # torch has ended one, which the script may yet survive

    def hear(self, evidence: Evidence) -> None:
        self.latest = evidence
        if evidence.at_barrier and evidence.groups:
            self.at_last_barrier = evidence

    def note_gpu_wait(self, evidence: Evidence | None) -> None:
        self.last_on_gpu = evidence or self.last_on_gpu

    def note_error(self, error: ScriptError | None) -> None:
        if error and error.evidence and error.evidence.waits:
            self.broken = self.broken or error

    def forget(self) -> None:
        self.latest = Evidence()

    def note_new_group(self) -> None:
        self.latest, self.broken = Evidence(), None


@dataclass
class StopCalls:
    """The script's use of `stop_requested()`, and of the time limit's warning."""

    asks: bool = False
    made: int | None = None  # once it has said
    warned: bool = False
    heeds_warning: bool = True  # as far as we know
    limit_warning: LimitWarning | None = None  # the last that it has been sent
    has_handler: bool = False  # of the script's own, for that

    def note_asking(self) -> None:
        self.asks, self.made = True, None

    def note_made(self, count: int) -> None:
        self.made = count

    def note_warning(self) -> None:
        self.warned = True

    def note_limit_warning(self, warning: LimitWarning) -> None:
        self.warned, self.has_handler, self.limit_warning = True, True, warning

    def note_no_handler(self) -> None:
        self.warned, self.has_handler = True, False

    @property
    def has_heeded(self) -> bool:
        """Once it has ended. The rank itself looks only at its handler for SIGUSR1."""
        is_other = self.limit_warning is not None and self.limit_warning.signal != signal.SIGUSR1
        return self.warned and (self.heeds_warning or is_other)

    def note_return(self, heeds_warning: bool) -> None:
        self.heeds_warning = heeds_warning

    def note_speaker_left(self, still_asks: bool) -> None:
        self.asks &= still_asks


@dataclass
class KernelsView:
    stopped_since: float | None = None
    uninterruptible_since: float | None = None
    traced: bool = False

    def see(self, seen: RankSeen, now: float) -> None:
        self.traced = seen.traced
        self.stopped_since = _since(self.stopped_since, seen.stopped, now)
        self.uninterruptible_since = _since(self.uninterruptible_since, seen.uninterruptible, now)

    def note_beat(self) -> None:
        self.stopped_since, self.traced = None, False


@dataclass(frozen=True)
class Departure:
    """The rank has closed its connections while a peer may have needed them."""

    what: str
    at: float
    on_a_guess: bool = False
    advice: str = ""


@dataclass
class Treatment:
    """What the agent has done to the rank, and found in it."""

    signals: set[int] = field(default_factory=set)
    dismissals: int = 0  # how often it was told to exit, after its script
    cut: Incident | None = None  # it was dismissed while it might still have done work
    failure: Incident | None = None
    cut_save: tuple[str, ...] | None = None  # as in `RankEnd`

    def note_signal(self, number: int) -> None:
        self.signals.add(number)

    def note_cut_save(self, files: tuple[str, ...]) -> None:
        self.cut_save = files

    def note_dismissal(self, cut: Incident | None) -> None:
        self.dismissals, self.cut = self.dismissals + 1, self.cut or cut

    def note_failure(self, failure: Incident) -> None:
        self.failure = self.failure or failure


def _since(start: float | None, holds: bool, now: float) -> float | None:
    return (now if start is None else start) if holds else None
