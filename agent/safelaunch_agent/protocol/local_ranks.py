"""One node's ranks in one attempt: their barrier, their failures and their stop."""

import signal
from collections.abc import Callable

from safelaunch_agent.protocol import demands
from safelaunch_agent.protocol.events import (
    LingerSeen,
    RankEvent,
    RankExited,
    RankSaid,
    RankSeen,
    SpeakerLeft,
    StacksTaken,
    WorkSeen,
)
from safelaunch_agent.protocol.exit_clock import POLLING_FACTOR
from safelaunch_agent.protocol.incidents import Cause, Incident
from safelaunch_agent.protocol.inquiry import Inquiry
from safelaunch_agent.protocol.instructions import (
    NodeInstruction,
    NotifyRank,
    OrderRank,
    Release,
    Say,
    ShowHolders,
)
from safelaunch_agent.protocol.messages import (
    EVERY_BARRIER,
    Demand,
    Directive,
    Hold,
    NodeInfo,
    RankEnd,
)
from safelaunch_agent.protocol.phases import Stage
from safelaunch_agent.protocol.pulse import Pulse
from safelaunch_agent.protocol.rank_messages import (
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
    Order,
    Returned,
    ScriptError,
    Warned,
)
from safelaunch_agent.protocol.rank_state import RankState
from safelaunch_agent.protocol.stop_agreement import StopAgreement
from safelaunch_agent.protocol.stopping import Stopping
from safelaunch_agent.protocol.timeouts import Timeouts
from safelaunch_agent.protocol.wording import SAME_STEPS, SPARED, numbered

SUSPECT_FOR = 60.0
GPUS_LAST_CHANCE = 2.0
STALE_BEATS = 1.5  # for which a peer may still report a wait that has ended


class LocalRanks:
    def __init__(
        self,
        node: NodeInfo,
        first_rank: int,
        timeouts: Timeouts,
        emit: Callable[[NodeInstruction], None],
        now: float,
    ) -> None:
        self._host = node.host
        self._timeouts = timeouts
        self._emit = emit
        self._ranks = [
            RankState(i, first_rank + i, node.host, Pulse(now), {"started": now})
            for i in range(node.ranks)
        ]
        self.inquiry = Inquiry(self._ranks, timeouts, emit)
        self._incidents: dict[int, Incident] = {}  # in the order in which the ranks failed
        self._dismissals = 0
        self.stopping = Stopping(self._ranks, self.inquiry, timeouts, emit)
        self.stop_agreement = StopAgreement(self._ranks, emit)

    # What the node reports

    @property
    def stage(self) -> Stage:
        if not self._alive:
            return Stage.REAPED
        returned = all(rank.status is not None or rank.lingering for rank in self._alive)
        return Stage.RETURNED if returned else Stage.RUNNING

    @property
    def barrier(self) -> int:
        """A rank with collectives pending holds it shut, so that we see who owes them."""
        reached = (
            rank.barrier - (rank.pending and not self.stopping.begun) for rank in self._alive
        )
        return min(reached, default=EVERY_BARRIER)

    @property
    def unfinished(self) -> tuple[int, ...]:
        return tuple(rank.rank for rank in self._alive if not rank.waiting)

    @property
    def finishing(self) -> bool:
        return any(rank.waiting or rank.lingering for rank in self._alive)

    @property
    def demands(self) -> tuple[Demand, ...]:
        return demands.merge(
            demand
            for rank in self._alive
            for demand in demands.of_rank(rank.rank, rank.evidence, rank.destroying)
        )

    @property
    def hold(self) -> Hold:
        return max((rank.hold for rank in self._alive if rank.lingering), default=Hold.NOTHING)

    @property
    def incidents(self) -> tuple[Incident, ...]:
        return tuple(self._incidents.values())

    @property
    def warned(self) -> bool:
        return any(rank.warned for rank in self._ranks)

    @property
    def ends(self) -> tuple[RankEnd, ...]:
        return () if self._alive else tuple(rank.end() for rank in self._ranks)

    @property
    def _alive(self) -> list[RankState]:
        return [rank for rank in self._ranks if rank.alive]

    # What happens to it

    def handle(self, event: RankEvent, now: float) -> None:
        rank = self._ranks[event.local_rank]
        if not rank.alive:
            return
        match event:
            case RankSaid():
                self._on_report(rank, event, now)
            case SpeakerLeft():
                rank.barrier = max(rank.barrier, event.barriers)
                rank.waiting_since, rank.pending, rank.pulse.has_speaker = None, False, False
                rank.asks_for_stop &= event.still_asks_for_stop
            case RankExited():
                self._on_exit(rank, event, now)
            case WorkSeen():
                rank.pulse.see(event, rank.evidence.on_gpu, now)
            case StacksTaken():
                self.inquiry.receive(rank.local_rank, event.threads)
            case RankSeen():
                rank.traced = event.traced
                rank.stopped_since = _since(rank.stopped_since, event.stopped, now)
                rank.uninterruptible_since = _since(
                    rank.uninterruptible_since, event.uninterruptible, now
                )
            case LingerSeen():
                rank.hold, rank.inert = event.hold, event.inert
        self._note_incident(rank)

    def _on_exit(self, rank: RankState, exit: RankExited, now: float) -> None:
        rank.alive, rank.exit, rank.moments["exited"] = False, exit, now
        if exit.returncode == 0:
            rank.pulse.advance(now)
        skipped_barrier = rank.pulse.beat.initialised or rank.pulse.inits
        # The stop may have begun already: a peer's complaint can overtake the news of this exit.
        if skipped_barrier and not (rank.arrived or rank.signals_sent or rank.left_early):
            rank.leave_early("exited with code 0 while its peers still needed it", now)

    def _on_report(self, rank: RankState, said: RankSaid, now: float) -> None:
        match report := said.report:
            case Beat():
                rank.stopped_since, rank.traced = None, False
                if rank.pulse.hear(report, now) and not self.stopping.begun:
                    rank.evidence = Evidence()
            case Evidence():
                rank.hear_evidence(report)
            case Initialising():
                rank.pulse.inits += 1
                rank.in_group, rank.left_early = True, None
                rank.pulse.advance(now)
                rank.broken_wait, rank.evidence = None, Evidence()
                rank.moments.setdefault("initialising", now)
            case Initialised():
                rank.moments.setdefault("initialised", now)
            case InSections():
                rank.pulse.set_sections(report, now)
            case Hello():
                rank.pulse.start_over()
                rank.in_group = rank.destroy_waits = False
            case AsksForStop():
                rank.asks_for_stop, rank.calls_made = True, None
                self.stop_agreement.tell(rank)
            case Warned():
                rank.warned = True
            case CallsMade(count):
                rank.calls_made = count
            case Returned():
                rank.heeds_warning = report.heeds_warning
                rank.moments["returned"] = now
                self._note_broken_wait(rank, report.error)
                # Beneath a wrapper, more commands may follow this one.
                if not said.wrapped:
                    rank.status, rank.error, rank.hold = report.status, report.error, Hold.WORKING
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
                self._note_broken_wait(rank, report.unwinding)
                if report.unwinding:
                    if report.unwinding.kind is Cause.RANK_FAILED:
                        what = f"closed its process group during {report.unwinding.text}"
                        rank.leave_early(what, now)
                    self._release(rank, now)
            case Destroyed():
                rank.destroying, rank.waiting_since, rank.evidence = False, None, Evidence()
                rank.moments["destroyed"] = now
                rank.in_group = rank.destroy_waits = False
            case Finalizing():
                rank.finalizing = not said.wrapped
                rank.moments.setdefault("destroyed", now)

    def _note_broken_wait(self, rank: RankState, error: ScriptError | None) -> None:
        if error and error.evidence and error.evidence.waits:
            rank.broken_wait = rank.broken_wait or error

    def notify(self, number: int) -> None:
        """A rank whose script has returned is spared: its handlers go when it finalises."""
        for rank in self._alive:
            if rank.status is None:
                rank.warned |= number == signal.SIGUSR1
                gentle = rank.asks_for_stop and number == signal.SIGUSR1
                self._emit(NotifyRank(rank.local_rank, number, only_if_caught=gentle))

    def advance(self, directive: Directive, now: float) -> None:
        self.inquiry.advance(directive, directive.finishing or self.finishing, now)
        self.stop_agreement.advance(directive)
        self.stopping.advance(now)
        self._open_barrier(directive, now)
        self._dismiss_lingerers(directive)
        for rank in self._alive:
            self._check_liveness(rank, now)
            if not self.stopping.begun:
                self._check_debts(rank, directive.demands, now)
        for rank in self._ranks:
            # Its peers would have failed by now, so it is no suspect for whatever comes later.
            if not self.stopping.begun and rank.alive and now - rank.left_at > SUSPECT_FOR:
                rank.left_early = None
            self._note_incident(rank)

    # The barrier

    def _open_barrier(self, directive: Directive, now: float) -> None:
        timeout, gave_up = self._timeouts.barrier, []
        for rank in self._alive:
            if rank.waiting_since is None:
                continue
            all_there = rank.barrier <= directive.barrier
            # After a mere signal, a peer that is still saving may yet complete what is pending.
            no_more_to_come = all_there or self.stopping.after_failure
            if rank.pending and no_more_to_come and now - rank.waiting_since >= GPUS_LAST_CHANCE:
                self._release(rank, now, in_vain=self.stopping.begun)
            elif not rank.pending and (all_there or self.stopping.signalled):
                self._release(rank, now)
            elif now - rank.waiting_since >= timeout:
                self._release(rank, now)
                gave_up.append(rank.rank)
                rank.leave_early("finished while its peers still needed it", now)
        if gave_up and timeout:
            who = f"{numbered('rank', gave_up)} on {self._host}"
            mend = "if the others wait for it to go on, set --barrier-timeout 0"
            self._emit(Say(f"{who} left the barrier after {timeout:g} s; {mend}"))

    def _check_debts(self, rank: RankState, wanted: tuple[Demand, ...], now: float) -> None:
        evidence = rank.evidence
        at_barrier = rank.waiting and evidence.at_barrier
        waited = 0.0 if rank.waiting_since is None else now - rank.waiting_since
        just_arrived = waited < STALE_BEATS * self._timeouts.beat_interval
        for demand in sorted(wanted, key=demands.is_vague):
            if demand.rank == rank.rank or not demands.may_be_owed(demand, evidence):
                continue
            if just_arrived and demand.group is None:  # no count shows that its last send met it
                continue
            what = f"finished while rank {demand.rank} waited for it in {demand.operation}"
            never_met = demands.is_never_met(demand, evidence)
            if at_barrier and demands.ends_when_rank_leaves(demand, evidence):
                rank.leave_early(what, now, on_a_guess=demands.is_vague(demand))
                self._release(rank, now)
            elif at_barrier and never_met:
                self._end_hang(rank, what, advice=SAME_STEPS)
            elif rank.lingering and rank.inert and never_met:
                self._show_holders(rank, "will never exit")
                self._end_hang(rank, what, advice=SAME_STEPS)
            else:
                continue
            return

    def _release(self, rank: RankState, now: float, in_vain: bool = False) -> None:
        rank.moments["released"] = now
        rank.waiting_since, rank.hold, rank.pending = None, Hold.WORKING, False
        self._emit(Release(rank.local_rank, in_vain))

    # Ranks that do not end by themselves

    def _dismiss_lingerers(self, directive: Directive) -> None:
        due, self._dismissals = directive.dismissals > self._dismissals, directive.dismissals
        for rank in self._alive:
            if rank.lingering and rank.hold is not Hold.WORKING:
                if directive.overdue:
                    self._show_holders(rank, f"does not exit{self._describe_limit(rank)}")
                if due:
                    self._dismiss(rank)

    def _describe_limit(self, rank: RankState) -> str:
        limit = self._timeouts.exit * (POLLING_FACTOR if rank.hold is Hold.POLLING else 1)
        return f" and is ended once it has idled for {limit:g} s" if limit < float("inf") else ""

    def _dismiss(self, rank: RankState) -> None:
        if rank.status is None:
            # The lines after the call have not run, so this cannot count as a success. The first
            # round is left to the other ranks, whose end may be all that the call waits for.
            if self._dismissals > 1:
                self._end_hang(rank, "is stuck in destroy_process_group()")
            return
        if not rank.dismissals:
            who = f"rank {rank.rank} on {self._host}"
            self._emit(Say(f"warning: ending {who}; its script's status, {rank.status}, stands"))
        rank.dismissals += 1
        if rank.finalizing or rank.dismissals > 2:
            self.stopping.send(rank, signal.SIGKILL)
        else:
            order = Order.STOP_WAITING if rank.dismissals == 1 else Order.EXIT_NOW
            self._emit(OrderRank(rank.local_rank, order))

    def _show_holders(self, rank: RankState, problem: str) -> None:
        if not rank.holders_shown:
            rank.holders_shown = True
            heading = f"warning: rank {rank.rank} on {self._host} {problem}. It is held by:"
            self._emit(ShowHolders(rank.local_rank, heading))

    def _check_liveness(self, rank: RankState, now: float) -> None:
        """Missing beats prove nothing, since a healthy C call may hold the GIL for hours."""
        limits = self._timeouts
        if rank.stopped_since is not None and now - rank.stopped_since >= limits.heartbeat:
            self._end_hang(rank, f"was stopped by a signal for {limits.heartbeat:g} s")
        since = rank.uninterruptible_since
        if since is not None and now - since >= limits.uninterruptible:
            what = f"was stuck in the kernel for {limits.uninterruptible:g} s"
            self._end_hang(rank, what, Cause.NODE_BROKEN)

    def _end_hang(
        self, rank: RankState, what: str, cause: Cause = Cause.RANK_FAILED, advice: str = ""
    ) -> None:
        if not self._timeouts.only_warns:
            rank.convict(what, cause, advice)
        elif what != rank.spared_for:
            rank.spared_for = what
            self._emit(Say(f"warning: rank {rank.rank} on {self._host} {what}; {SPARED}"))

    def _note_incident(self, rank: RankState) -> None:
        if incident := rank.incident():
            self._incidents[rank.rank] = incident
        else:
            self._incidents.pop(rank.rank, None)


def _since(start: float | None, holds: bool, now: float) -> float | None:
    return (now if start is None else start) if holds else None
