"""All that an agent knows about one of its ranks: what it has said, and what is seen of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from safelaunch_agent.model import events, rank_messages
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.outlook import Outlook
from safelaunch_agent.model.rank_messages import Evidence, ScriptError, UnusualInit
from safelaunch_agent.model.rank_parts import (
    AtBarrier,
    Departure,
    KernelsView,
    StopCalls,
    Treatment,
    WaitEvidence,
)
from safelaunch_agent.model.rank_progress import RankProgress


@dataclass
class RankState:
    local_rank: int
    rank: int
    host: str
    progress: RankProgress
    moments: dict[str, float]  # when it reached each step of its life

    barrier: AtBarrier = field(default_factory=AtBarrier)
    waits: WaitEvidence = field(default_factory=WaitEvidence)
    stop_calls: StopCalls = field(default_factory=StopCalls)
    kernel: KernelsView = field(default_factory=KernelsView)
    treatment: Treatment = field(default_factory=Treatment)

    in_group: bool = False  # the Python that speaks for it, from its init to its destroy
    unusual_init: UnusualInit | None = None  # until it is known to have worked
    last_progress: float | None = None  # before the stop began
    departure: Departure | None = None

    returned: rank_messages.Returned | None = None  # once its script has
    outlook: Outlook = field(default_factory=Outlook)  # while it lingers
    asleep_until: float = 0.0  # likewise
    finalizing: bool = False
    alive: bool = True
    exit: events.RankExited = field(default_factory=lambda: events.RankExited(0, None))

    @property
    def status(self) -> int | None:
        return self.returned.status if self.returned else None

    @property
    def error(self) -> ScriptError | None:
        return self.returned.error if self.returned else None

    @property
    def lingering(self) -> bool:
        """Nothing of the script is left to run but its ending, and we are not what holds it."""
        is_ending = self.returned is not None or self.barrier.destroying
        return self.alive and is_ending and not self.barrier.waiting

    # What the agent decides

    def release(self, now: float) -> None:
        self.moments["released"], self.outlook = now, Outlook()
        self.barrier.leave()

    def leave_early(
        self, what: str, now: float, on_a_guess: bool = False, advice: str = ""
    ) -> None:
        self.departure = Departure(what, now, on_a_guess, advice)

    def excuse_departure(self) -> None:
        self.departure = None

    def fail(self, what: str, cause: Cause = Cause.RANK_FAILED, advice: str = "") -> None:
        self.treatment.note_failure(Incident(cause, self.host, what, rank=self.rank, advice=advice))

    def give_up(self) -> None:
        self.fail("survived SIGKILL", Cause.NODE_BROKEN)
        self.alive = False

    # What it hears

    def record(self, event: events.RankEvent, stopping: bool, now: float) -> None:
        """While the ranks are `stopping`, evidence is kept, since it tells who waited for whom."""
        match event:
            case events.RankSaid(report=rank_messages.Beat() as beat):
                self.kernel.note_beat()
                if self.progress.hear(beat, now) and not stopping:
                    self.waits.forget()
                    self.last_progress = now if beat.initialised or beat.calls_heartbeat else None
            case events.RankSaid(_, report, wrapped):
                self._record_news(report, wrapped, now)
            case events.SpeakerLeft():
                self.barrier.skip(event.barriers)
                self.progress.lose_speaker()
                self.stop_calls.note_speaker_left(event.still_asks_for_stop)
            case events.RankExited():
                self._record_exit(event, now)
            case events.WorkSeen():
                self.progress.see(event, self.waits.latest.on_gpu, now)
            case events.RankSeen():
                self.kernel.see(event, now)
            case events.RankWarned(_, warning):
                self.stop_calls.note_limit_warning(warning)
            case events.LingerSeen(_, outlook):
                self.outlook = outlook
                self.asleep_until = now + outlook.asleep_for if outlook.asleep_for else 0.0

    def _record_news(self, report: rank_messages.RankNews, wrapped: bool, now: float) -> None:
        match report:
            case rank_messages.Hello():
                self.in_group, self.unusual_init = False, None
                self.progress.start_over()
                self.barrier.note_next_python()
            case rank_messages.Initialising():
                self.in_group, self.departure, self.unusual_init = True, None, None
                self.progress.note_init(now)
                self.waits.note_new_group()
                self.moments.setdefault("initialising", now)
            case UnusualInit():
                self.unusual_init = report
            case rank_messages.Initialised():
                # NCCL meets its peers only at the first collective. Elsewhere than on the job's
                # store those may be anybody, so nothing more can be said.
                if self.unusual_init and not self.unusual_init.on_jobs_store:
                    self.unusual_init = None
                self.moments.setdefault("initialised", now)
            case Evidence():
                self._record_evidence(report)
            case rank_messages.InSections():
                self.progress.set_sections(report, now)
            case rank_messages.AsksForStop():
                self.stop_calls.note_asking()
            case rank_messages.Warned():
                self.stop_calls.note_no_handler()
            case rank_messages.CallsMade(count):
                self.stop_calls.note_made(count)
            case rank_messages.Returned():
                self._record_return(report, wrapped, now)
            case rank_messages.Arrived():
                self._record_arrival(report, wrapped, now)
            case rank_messages.Destroyed():
                self.in_group, self.moments["destroyed"] = False, now
                self.barrier.note_destroyed()
                self.waits.forget()
            case rank_messages.Finalizing():
                self.finalizing = not wrapped
                self.moments.setdefault("destroyed", now)

    def _record_evidence(self, evidence: Evidence) -> None:
        self.waits.hear(evidence)
        if self.barrier.destroy_waits and not evidence.groups:  # inside it, nothing can be read
            return
        if any(wait.on_device for wait in evidence.waits):
            self.waits.note_gpu_wait(evidence)
        elif evidence.at_barrier and evidence.groups and not evidence.recorder_problem:
            # With no groups it has not looked, and with a problem it has not seen.
            self.barrier.note_gpu_done()

    def _record_return(self, returned: rank_messages.Returned, wrapped: bool, now: float) -> None:
        error, self.moments["returned"] = returned.error, now
        self.stop_calls.note_return(returned.heeds_warning)
        self.waits.note_error(error)
        if not wrapped:  # beneath a wrapper, more commands may follow this one
            self.returned, self.outlook = returned, Outlook()
        elif error and error.kind is Cause.RANK_FAILED and self.in_group:
            self.leave_early(f"left its process group with {error.text}", now)

    def _record_arrival(self, arrived: rank_messages.Arrived, wrapped: bool, now: float) -> None:
        error, self.moments["arrived"] = arrived.unwinding, now
        self.barrier.arrive(arrived, wrapped, now)
        self.waits.note_gpu_wait(arrived.pending)
        self.waits.note_error(error)
        if error and error.kind is Cause.RANK_FAILED:
            self.leave_early(f"closed its process group during {error.text}", now)

    def _record_exit(self, exit: events.RankExited, now: float) -> None:
        self.alive, self.exit, self.moments["exited"] = False, exit, now
        if exit.returncode == 0:
            self.progress.advance(now)
        had_peers = self.progress.beat.initialised or self.progress.inits
        # The stop may have begun already: a peer's complaint can overtake the news of this exit.
        if had_peers and not (self.barrier.has_arrived or self.treatment.signals or self.departure):
            self.leave_early("exited with code 0 while its peers still needed it", now)


def living(ranks: Iterable[RankState]) -> list[RankState]:
    return [rank for rank in ranks if rank.alive]
