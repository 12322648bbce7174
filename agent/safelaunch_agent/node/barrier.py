"""Holds a finished rank before its destroy until all have come, or until a peer needs it gone.

A rank that has more to run, as after the script's own destroy, is held only while a peer may still
use its connections. The others may be waiting for what it does next, as for a file.
"""

from collections.abc import Callable, Sequence

from safelaunch_agent.diagnosis.hangs import library_calls
from safelaunch_agent.diagnosis.ranks import demands
from safelaunch_agent.model.instructions import NodeInstruction, Release
from safelaunch_agent.model.messages import EVERY_BARRIER, Demand, Directive
from safelaunch_agent.model.notices import Say
from safelaunch_agent.model.rank_state import RankState, living
from safelaunch_agent.model.timeouts import LAST_MOMENT, Timeouts
from safelaunch_agent.model.wording import numbered
from safelaunch_agent.node.stopping import Stopping
from safelaunch_agent.node.stuck_ranks import StuckRanks


class Barrier:
    def __init__(
        self,
        ranks: Sequence[RankState],
        stopping: Stopping,
        stuck: StuckRanks,
        timeouts: Timeouts,
        emit: Callable[[NodeInstruction], None],
    ) -> None:
        self._ranks = ranks
        self._stopping = stopping
        self._stuck = stuck
        self._timeouts = timeouts
        self._emit = emit

    @property
    def reached(self) -> int:
        """The last one that all ranks have come to.

        A rank with collectives pending holds it shut, so that we see who owes them.
        """
        reached = (
            rank.barrier.number - (rank.barrier.pending and not self._stopping.begun)
            for rank in living(self._ranks)
        )
        return min(reached, default=EVERY_BARRIER)

    def asks_who_lags(self, now: float) -> bool:
        """It asks one beat before it can use the answer. Most barriers have opened by then."""
        held = (rank.barrier for rank in living(self._ranks) if not rank.barrier.exiting)
        since = (each.waiting_since for each in held if each.waiting_since is not None)
        return now - min(since, default=now) >= self._timeouts.missed_beat

    def cleared(self, now: float) -> int:
        """The last one that no rank lags behind, inside an operation."""
        lagging = (rank for rank in living(self._ranks) if self._may_be_in_operation(rank, now))
        return min(
            (rank.barrier.number - rank.barrier.pending for rank in lagging), default=EVERY_BARRIER
        )

    def _may_be_in_operation(self, rank: RankState, now: float) -> bool:
        progress, evidence = rank.progress, rank.waits.latest
        heard_at = progress.heard_at
        if heard_at is None or now - heard_at >= self._timeouts.missed_beat:
            return True
        if evidence.groups and not evidence.recorder_problem:  # a beat only hints at a wait
            return bool(evidence.waits)
        return progress.wait_at is not None and progress.wait_at < heard_at

    def open(self, directive: Directive, now: float) -> None:
        timeout, gave_up = self._timeouts.barrier, []
        for rank in living(self._ranks):
            if rank.barrier.waiting_since is None:
                continue
            waited = now - rank.barrier.waiting_since
            all_there = rank.barrier.number <= directive.barrier
            # After a mere signal, a peer that is still saving may yet complete what is pending.
            no_more_to_come = all_there or self._stopping.after_failure
            if rank.barrier.pending and no_more_to_come and waited >= LAST_MOMENT:
                self.release(rank, now, in_vain=self._stopping.begun)
            elif not rank.barrier.pending and (all_there or self._stopping.signalled):
                self.release(rank, now)
            elif waited >= timeout or self._is_held_for_nothing(rank, waited, directive):
                gave_up += [rank.rank] if waited >= timeout else []
                self.release(rank, now)
                rank.leave_early("finished while its peers still needed it", now)
        if gave_up and timeout:
            who = f"{numbered('rank', gave_up)} on {self._ranks[0].host}"
            self._emit(Say(f"{who} left the barrier after {timeout:g} s"))

    def _is_held_for_nothing(self, rank: RankState, waited: float, directive: Directive) -> bool:
        all_waits_show = waited >= self._timeouts.missed_beat + self._timeouts.beat_interval
        nobody_lags = all_waits_show and rank.barrier.number <= directive.cleared
        # Inside the destroy it would wait for these, and could no longer say so.
        has_own_waits = rank.barrier.pending or rank.waits.latest.waits
        return nobody_lags and not (rank.barrier.exiting or has_own_waits)

    def check_debts(self, directive: Directive, now: float) -> None:
        """A peer may wait for something that a finished rank will never send."""
        for rank in () if self._stopping.begun else living(self._ranks):
            self._check_debts(rank, directive.demands, now)

    def _check_debts(self, rank: RankState, wanted: tuple[Demand, ...], now: float) -> None:
        in_destroy = rank.barrier.destroying and not rank.barrier.waiting
        evidence = rank.waits.at_last_barrier if in_destroy else rank.waits.latest
        at_barrier = rank.barrier.waiting and evidence.at_barrier
        waited = 0.0 if rank.barrier.waiting_since is None else now - rank.barrier.waiting_since
        just_arrived = waited < self._timeouts.missed_beat  # a peer's wait may have ended since
        for demand in sorted(wanted, key=demands.is_vague):
            if demand.rank == rank.rank or not demands.may_be_owed(demand, evidence):
                continue
            if just_arrived and demand.group is None:  # no count shows that its last send met it
                continue
            call = demand.purpose.value if demand.purpose else demand.operation
            what = f"finished while rank {demand.rank} waited for it in {call}"
            advice = library_calls.advice_for_absence(demand.purpose)
            never_met = demands.is_never_met(demand, evidence)
            raises = demands.ends_when_rank_leaves(demand, evidence)
            if at_barrier and raises:
                rank.leave_early(what, now, demands.is_vague(demand), advice)
                self.release(rank, now)
            elif (at_barrier or in_destroy) and never_met and not raises:
                self._stuck.end_hang(rank, what, advice=advice)
            elif rank.lingering and rank.outlook.inert and never_met:
                self._stuck.show_holders(rank, "will never exit")
                self._stuck.end_hang(rank, what, advice=advice)
            else:
                continue
            return

    def release(self, rank: RankState, now: float, in_vain: bool = False) -> None:
        rank.release(now)
        self._emit(Release(rank.local_rank, in_vain))
