"""Keeps a rank's state up to date with what it says, and with what is seen of it."""

from safelaunch_agent.model.events import (
    LingerSeen,
    RankEvent,
    RankExited,
    RankSaid,
    RankSeen,
    SpeakerLeft,
    WorkSeen,
)
from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.outlook import Outlook
from safelaunch_agent.model.rank_messages import (
    Arrived,
    AsksForStop,
    Beat,
    CallsMade,
    Destroyed,
    Evidence,
    Finalizing,
    Hello,
    Initialised,
    Initialising,
    InSections,
    Returned,
    ScriptError,
    UnusualInit,
    Warned,
)
from safelaunch_agent.model.rank_state import RankState


def record(rank: RankState, event: RankEvent, stopping: bool, now: float) -> None:
    """While the ranks are `stopping`, evidence is kept, since it tells who waited for whom."""
    match event:
        case RankSaid(report=Beat() as beat):
            rank.stopped_since, rank.traced = None, False
            if rank.progress.hear(beat, now) and not stopping:
                rank.evidence = Evidence()
                rank.last_progress = now if beat.initialised or beat.calls_heartbeat else None
        case RankSaid():
            _record_news(rank, event, now)
        case SpeakerLeft():
            rank.barrier = max(rank.barrier, event.barriers)
            rank.waiting_since, rank.pending, rank.progress.has_speaker = None, False, False
            rank.asks_for_stop &= event.still_asks_for_stop
        case RankExited():
            _record_exit(rank, event, now)
        case WorkSeen():
            rank.progress.see(event, rank.evidence.on_gpu, now)
        case RankSeen():
            rank.traced = event.traced
            rank.stopped_since = _since(rank.stopped_since, event.stopped, now)
            rank.uninterruptible_since = _since(
                rank.uninterruptible_since, event.uninterruptible, now
            )
        case LingerSeen(_, outlook):
            rank.outlook = outlook
            rank.asleep_until = now + outlook.asleep_for if outlook.asleep_for else 0.0


def _record_exit(rank: RankState, exit: RankExited, now: float) -> None:
    rank.alive, rank.exit, rank.moments["exited"] = False, exit, now
    if exit.returncode == 0:
        rank.progress.advance(now)
    skipped_barrier = rank.progress.beat.initialised or rank.progress.inits
    # The stop may have begun already: a peer's complaint can overtake the news of this exit.
    if skipped_barrier and not (rank.arrived or rank.signals_sent or rank.left_early):
        rank.leave_early("exited with code 0 while its peers still needed it", now)


def _record_news(rank: RankState, said: RankSaid, now: float) -> None:
    match report := said.report:
        case Evidence():
            _record_evidence(rank, report)
        case Initialising():
            rank.progress.inits += 1
            rank.in_group, rank.left_early, rank.unusual_init = True, None, None
            rank.progress.advance(now)
            rank.broken_wait, rank.evidence = None, Evidence()
            rank.moments.setdefault("initialising", now)
        case UnusualInit():
            rank.unusual_init = report
        case Initialised():
            # NCCL meets its peers only at the first collective. Elsewhere than on the job's
            # store those may be anybody, so nothing more can be said.
            if rank.unusual_init and not rank.unusual_init.on_jobs_store:
                rank.unusual_init = None
            rank.moments.setdefault("initialised", now)
        case InSections():
            rank.progress.set_sections(report, now)
        case Hello():
            rank.progress.start_over()
            rank.in_group = rank.destroy_waits = False
            rank.unusual_init = None
        case AsksForStop():
            rank.asks_for_stop, rank.calls_made = True, None
        case Warned():
            rank.warned = True
        case CallsMade(count):
            rank.calls_made = count
        case Returned():
            rank.heeds_warning = report.heeds_warning
            rank.moments["returned"] = now
            _note_broken_wait(rank, report.error)
            # Beneath a wrapper, more commands may follow this one.
            if not said.wrapped:
                rank.status, rank.error, rank.outlook = report.status, report.error, Outlook()
            elif report.error and report.error.kind is Cause.RANK_FAILED and rank.in_group:
                rank.leave_early(f"left its process group with {report.error.text}", now)
        case Arrived():
            rank.barrier, rank.waiting_since = max(rank.barrier, report.barrier), now
            rank.arrived = True
            rank.exiting = report.exiting and not said.wrapped
            rank.destroying = not report.exiting and not said.wrapped
            rank.pending = rank.destroy_waits = report.pending is not None
            rank.moments["arrived"] = now
            rank.last_gpu_wait = report.pending or rank.last_gpu_wait
            _note_broken_wait(rank, report.unwinding)
            if report.unwinding and report.unwinding.kind is Cause.RANK_FAILED:
                rank.leave_early(f"closed its process group during {report.unwinding.text}", now)
        case Destroyed():
            rank.destroying, rank.waiting_since, rank.evidence = False, None, Evidence()
            rank.moments["destroyed"] = now
            rank.in_group = rank.destroy_waits = False
        case Finalizing():
            rank.finalizing = not said.wrapped
            rank.moments.setdefault("destroyed", now)


def _note_broken_wait(rank: RankState, error: ScriptError | None) -> None:
    if error and error.evidence and error.evidence.waits:
        rank.broken_wait = rank.broken_wait or error


def _record_evidence(rank: RankState, evidence: Evidence) -> None:
    rank.evidence = evidence
    if evidence.at_barrier and evidence.groups:
        rank.at_last_barrier = evidence
    if rank.destroy_waits and not evidence.groups:  # inside the destroy, nothing can be read
        return
    if any(wait.on_device for wait in evidence.waits):
        rank.last_gpu_wait = evidence
    elif evidence.at_barrier and evidence.groups and not evidence.recorder_problem:
        # With no groups it has not looked, and with a problem it has not seen.
        rank.pending = rank.destroy_waits = False


def _since(start: float | None, holds: bool, now: float) -> float | None:
    return (now if start is None else start) if holds else None
