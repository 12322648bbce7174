"""All that an agent knows about one of its ranks."""

import signal
from dataclasses import dataclass, field

from msgspec.structs import replace

from safelaunch_agent.protocol.events import RankExited
from safelaunch_agent.protocol.incidents import Cause, Incident
from safelaunch_agent.protocol.messages import Hold, RankEnd
from safelaunch_agent.protocol.pulse import Pulse
from safelaunch_agent.protocol.rank_messages import Evidence, ScriptError
from safelaunch_agent.protocol.stacks import Crash, users_frames
from safelaunch_agent.protocol.standings import Activity, Standing, Wait, WaitKind
from safelaunch_agent.protocol.wording import describe_end, exit_code

SILENT_BEATS = 3
UNSEEN_WAIT = Wait(WaitKind.UNKNOWN, "a collective", on_device=True)


@dataclass
class RankState:
    local_rank: int
    rank: int
    host: str
    pulse: Pulse
    moments: dict[str, float] = field(default_factory=dict)
    alive: bool = True
    exit: RankExited = field(default_factory=lambda: RankExited(0, None))
    status: int | None = None  # the script's own, once it has returned
    error: ScriptError | None = None
    broken_wait: ScriptError | None = None  # one of torch's, which the script may yet survive

    in_group: bool = False  # the Python that speaks for it, from its init to its destroy
    barrier: int = 0
    arrived: bool = False  # at any barrier
    waiting_since: float | None = None
    destroying: bool = False  # inside the script's own call, at the barrier or past it
    pending: bool = False  # it is at the barrier, and its destroy would wait for its GPU
    destroy_waits: bool = False  # likewise, but it stays so past the barrier
    exiting: bool = False
    finalizing: bool = False
    evidence: Evidence = field(default_factory=Evidence)
    last_gpu_wait: Evidence | None = None  # NCCL's watchdog ends the wait before the process
    left_early: str | None = None
    left_at: float = 0.0
    left_on_a_guess: bool = False

    hold: Hold = Hold.WORKING  # until a look shows otherwise
    inert: bool = False
    holders_shown: bool = False
    dismissals: int = 0

    asks_for_stop: bool = False
    calls_made: int | None = None
    warned: bool = False
    heeds_warning: bool = True  # as far as we know

    stopped_since: float | None = None
    uninterruptible_since: float | None = None
    traced: bool = False
    signals_sent: set[int] = field(default_factory=set)
    convicted: Incident | None = None  # a failure that the agent found, not the rank
    spared_for: str = ""  # the last one that `--on-hang warn` has made a warning

    @property
    def waiting(self) -> bool:
        return self.waiting_since is not None

    @property
    def lingering(self) -> bool:
        """Nothing of the script is left to run but its ending, and we are not what holds it."""
        return self.alive and not self.waiting and (self.status is not None or self.destroying)

    def hear_evidence(self, evidence: Evidence) -> None:
        self.evidence = evidence
        if self.destroy_waits and not evidence.groups:  # inside the destroy, nothing can be read
            return
        if any(wait.on_device for wait in evidence.waits):
            self.last_gpu_wait = evidence
        elif evidence.at_barrier and evidence.groups:  # with no groups, it has not looked
            self.pending = self.destroy_waits = False

    def convict(self, what: str, cause: Cause = Cause.RANK_FAILED, advice: str = "") -> None:
        found = Incident(cause, self.host, what, rank=self.rank, advice=advice)
        self.convicted = self.convicted or found

    def leave_early(self, what: str, now: float, on_a_guess: bool = False) -> None:
        self.left_early, self.left_at, self.left_on_a_guess = what, now, on_a_guess

    def incident(self) -> Incident | None:
        if self.convicted:
            return self.convicted
        returncode = self._own_returncode()
        if not returncode:
            if self.left_early:
                kind = Cause.MAY_HAVE_LEFT_EARLY if self.left_on_a_guess else Cause.LEFT_EARLY
                return Incident(kind, self.host, self.left_early, rank=self.rank)
            return None
        crash = self.exit.crash.frames if self.exit.crash else ()
        native = self.exit.last_words or ScriptError(describe_end(returncode))
        error = self.error or replace(native, frames=native.frames or crash)
        cause, what, details = error.kind, error.text, error.details
        if self.exit.memory_kill and exit_code(returncode) == 128 + signal.SIGKILL:
            cause, what = Cause.OUT_OF_MEMORY, f"ran out of memory ({self.exit.memory_kill})"
        elif self.exit.memory_kill and cause is Cause.RANK_FAILED:
            details += (
                f"the kernel has killed a process for want of memory ({self.exit.memory_kill})",
            )
        if cause is Cause.RANK_FAILED and self.signals_sent - {signal.SIGKILL}:
            cause = Cause.FAILED_WHILE_STOPPING
        return Incident(
            cause,
            self.host,
            what,
            exit_code(returncode),
            self.rank,
            frames=users_frames(error.frames),
            details=details,
        )

    def _own_returncode(self) -> int | None:
        """The process's code, unless we had a hand in it: then the script's."""
        returncode = self.exit.returncode
        ended_by_us = self.dismissals or -(returncode or 0) in self.signals_sent
        return self.status if ended_by_us or not returncode else returncode

    def end(self) -> RankEnd:
        returncode = self.exit.returncode
        if returncode is None:
            how = "was not seen to end"
        elif -returncode in self.signals_sent:
            how = f"{describe_end(returncode)} from safelaunch"
        else:
            error = self.error or self.exit.last_words
            how = error.text if error and returncode else describe_end(returncode)
        return RankEnd(self.rank, returncode, how, self.moments, self.warned and self.heeds_warning)

    def standing(self, now: float, beat_interval: float) -> Standing:
        pulse, broken = self.pulse, self.broken_wait
        evidence = (broken and broken.evidence) or self.evidence
        if self.destroy_waits and self.last_gpu_wait and not broken:
            evidence = replace(self.last_gpu_wait, on_gpu=True)
        words = self.exit.last_words
        watchdog_fired = words is not None and words.kind is Cause.TIMED_OUT
        if watchdog_fired and not evidence.waits:
            evidence = self.last_gpu_wait or replace(evidence, waits=(UNSEEN_WAIT,), in_wait=True)
        failed = bool(self.status or self.exit.returncode)
        answers = pulse.heard_at is not None and now - pulse.heard_at < SILENT_BEATS * beat_interval
        # Evidence grows stale while a rank is silent, but the last word of a failed one stands.
        waits = evidence.waits if failed or broken or (self.alive and answers) else ()
        is_current = (self.alive and answers) or evidence.at_barrier
        wait_at = now if pulse.wait_at is None else pulse.wait_at
        aborted = self.exit.returncode == -signal.SIGABRT
        limits = [wait.timeout for wait in waits if wait.timeout is not None]
        # The watchdog's words are lost to us if the script has sent its stderr elsewhere.
        waited = self.moments.get("exited", now) - wait_at + SILENT_BEATS * beat_interval
        expired = watchdog_fired or (aborted and any(waited >= limit for limit in limits))
        # Its own GPU has held the collective up, and its end is only the result.
        lagged = expired and bool(waits) and all(wait.queued for wait in waits)
        return Standing(
            self.rank,
            Activity.ON_GPU if lagged else self._activity(evidence),
            pulse.progress_at,
            pulse.work_at,
            wait_at if waits else 0.0,
            waits,
            evidence.last_call,
            evidence.in_wait,
            evidence.blocked,
            sending=bool(pulse.work and pulse.work.sending),
            timed_out=expired or bool(broken and broken.kind is Cause.TIMED_OUT),
            aborted=aborted and not expired and _in_collective(self.exit.crash),
            enqueued={key: group.enqueued for key, group in evidence.groups.items() if is_current},
            seat=evidence.group_rank,
            inits=None if pulse.heard_at is None else pulse.inits,
            initialised=pulse.beat.initialised,
            returned=self.status is not None,
            answers=answers or not self.alive or not pulse.has_speaker,
            calls_heartbeat=pulse.beat.calls_heartbeat,
            step=pulse.beat.step,
            section=pulse.section,
            overdue=pulse.overdue_section(now) if self.alive else None,
            way_out=evidence.way_out,
            recorder_problem=evidence.recorder_problem,
        )

    def _activity(self, evidence: Evidence) -> Activity:
        work = self.pulse.work
        for activity, applies in [
            (Activity.ENDED, not self.alive),
            (Activity.IN_DEBUGGER, self.traced or evidence.in_debugger),
            (Activity.FROZEN, self.stopped_since is not None),
            (Activity.AT_BARRIER, self.waiting and not self.destroy_waits),
            (Activity.IN_KERNEL, self.pulse.in_kernel),
            (Activity.ON_GPU, evidence.on_gpu),
            (Activity.WORKING, work and work.working),
            (Activity.IDLE, work),
        ]:
            if applies:
                return activity
        return Activity.UNKNOWN


def _in_collective(crash: Crash | None) -> bool:
    waits_there = ("/distributed_c10d.py", "/autograd/graph.py")
    innermost = crash.frames[-1:] if crash and crash.in_native_thread else ()
    return any(frame.file.endswith(waits_there) for frame in innermost)
