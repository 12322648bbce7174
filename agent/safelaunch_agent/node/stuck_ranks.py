"""Ends a rank that will not end by itself: it lingers after its script, or it is frozen."""

import signal
from collections.abc import Callable, Sequence

from safelaunch_agent.diagnosis.hangs.rank_wording import ADVICE
from safelaunch_agent.model.incidents import EXIT_CUT_SHORT, Cause, Incident
from safelaunch_agent.model.instructions import NodeInstruction, OrderRank, ShowHolders
from safelaunch_agent.model.messages import Directive
from safelaunch_agent.model.notices import warning
from safelaunch_agent.model.outlook import Hold
from safelaunch_agent.model.rank_messages import Order
from safelaunch_agent.model.rank_snapshot import Activity
from safelaunch_agent.model.rank_state import RankState, living
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.model.wording import SPARED
from safelaunch_agent.node.stopping import Stopping

DESTROY_ADVICE = "wait for every collective, send and receive before that call"
CUT_ADVICE = "have the script wait for that work or stop it, or raise --exit-timeout"


class StuckRanks:
    def __init__(
        self,
        ranks: Sequence[RankState],
        stopping: Stopping,
        timeouts: Timeouts,
        emit: Callable[[NodeInstruction], None],
    ) -> None:
        self._ranks = ranks
        self._stopping = stopping
        self._timeouts = timeouts
        self._emit = emit
        self._dismissals = 0
        self._holders_shown: set[int] = set()  # by rank, as is the next
        self._spared_for: dict[int, str] = {}  # the last failure that was only warned of

    def advance(self, directive: Directive, now: float) -> None:
        self._dismiss_lingerers(directive)
        for rank in living(self._ranks):
            self._check_liveness(rank, now)

    def _dismiss_lingerers(self, directive: Directive) -> None:
        due, self._dismissals = directive.dismissals > self._dismissals, directive.dismissals
        for rank in living(self._ranks):
            if rank.lingering and rank.outlook.hold is not Hold.WORKING:
                if directive.overdue:
                    self.show_holders(rank, f"does not exit{self._describe_limit(rank)}")
                if due:
                    self._dismiss(rank)

    def _describe_limit(self, rank: RankState) -> str:
        is_wakeable = rank.outlook.hold is Hold.WAKEABLE
        limit = self._timeouts.wakeable_exit if is_wakeable else self._timeouts.exit
        option = "ten times --exit-timeout" if is_wakeable else "--exit-timeout"
        text = f", and will be ended once it has idled for {limit:g} s ({option})"
        text += " and its sleeps have run out" * bool(rank.outlook.asleep_for)
        return text if limit < float("inf") else ""

    def _dismiss(self, rank: RankState) -> None:
        if rank.status is None:
            # The lines after the call have not run, so this cannot count as a success. The first
            # round is left to the other ranks, whose end may be all that the call waits for.
            if self._dismissals > 1:
                self.end_hang(rank, "is stuck in destroy_process_group()", advice=DESTROY_ADVICE)
            return
        who = f"rank {rank.rank} on {rank.host}"
        cut = None
        if rank.status == 0 and rank.outlook.hold is Hold.WAKEABLE and not rank.treatment.cut:
            cut = _cut_short(rank)
            self._emit(warning(f"ending {who}, although it might still do work"))
        elif not rank.treatment.dismissals:
            self._emit(warning(f"ending {who}; its script's status, {rank.status}, stands"))
        rank.treatment.note_dismissal(cut)
        if rank.finalizing or rank.treatment.dismissals > 2:
            self._stopping.send(rank, signal.SIGKILL)
        else:
            order = Order.STOP_WAITING if rank.treatment.dismissals == 1 else Order.EXIT_NOW
            self._emit(OrderRank(rank.local_rank, order))

    def show_holders(self, rank: RankState, problem: str) -> None:
        if rank.rank not in self._holders_shown:
            self._holders_shown.add(rank.rank)
            heading = f"rank {rank.rank} on {rank.host} {problem}. It is held by:"
            self._emit(ShowHolders(rank.local_rank, heading))

    def _check_liveness(self, rank: RankState, now: float) -> None:
        """Missing beats prove nothing, since a healthy C call may hold the GIL for hours."""
        limits = self._timeouts
        if (
            rank.kernel.stopped_since is not None
            and now - rank.kernel.stopped_since >= limits.heartbeat
        ):
            what = f"was stopped by a signal for {limits.heartbeat:g} s"
            if limits.ends_stopped_ranks:
                self.end_hang(rank, what, advice=ADVICE[Activity.FROZEN])
            else:
                self._warn(rank, what, "the job waits for a SIGCONT")
        since = rank.kernel.uninterruptible_since
        if since is not None and now - since >= limits.uninterruptible:
            what = f"was stuck in the kernel for {limits.uninterruptible:g} s"
            self.end_hang(rank, what, Cause.NODE_BROKEN)

    def end_hang(
        self, rank: RankState, what: str, cause: Cause = Cause.RANK_FAILED, advice: str = ""
    ) -> None:
        if self._timeouts.only_warns:
            self._warn(rank, what, SPARED)
        else:
            rank.fail(what, cause, advice)

    def _warn(self, rank: RankState, what: str, consequence: str) -> None:
        if what != self._spared_for.get(rank.rank):
            self._spared_for[rank.rank] = what
            self._emit(warning(f"rank {rank.rank} on {rank.host} {what}; {consequence}"))


def _cut_short(rank: RankState) -> Incident:
    outlook = rank.outlook
    return Incident(
        Cause.CUT_SHORT,
        rank.host,
        f"was ended after its script had succeeded, and work may be lost in {outlook.waiter}",
        EXIT_CUT_SHORT,
        rank.rank,
        frames=outlook.frames,
        details=outlook.details,
        advice=CUT_ADVICE,
    )
