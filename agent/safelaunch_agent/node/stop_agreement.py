"""Asks the ranks to end by themselves: by the time limit's warning, and through `stop_requested()`.

That turns true on the same call on every rank, with no collective. Each rank says how many calls it
has made, and holds its next one. The head names the call after the furthest, and all go on. A rank
that has yet to make its first call asks before it does.
"""

import math
import signal
from collections.abc import Callable, Sequence

from safelaunch_agent.model.instructions import NodeInstruction, OrderRank, WarnRank
from safelaunch_agent.model.messages import Directive, LimitWarning
from safelaunch_agent.model.rank_messages import Order
from safelaunch_agent.model.rank_state import RankState
from safelaunch_agent.model.timeouts import IDLE_POLL


class StopAgreement:
    def __init__(self, ranks: Sequence[RankState], emit: Callable[[NodeInstruction], None]) -> None:
        self._ranks = ranks
        self._emit = emit
        self._order: tuple[Order, int] = Order.CARRY_ON, 0
        self._next_warning = -math.inf

    def advance(self, directive: Directive, stopping: bool, now: float) -> None:
        if directive.warning and not stopping and now >= self._next_warning:
            self._warn(directive.warning, now)
        for rank in self._ranks if directive.warning or signal.SIGUSR1 in directive.signals else ():
            if rank.stop_calls.asks:  # even if the signal came before this attempt
                rank.stop_calls.note_warning()
        if directive.stop_call:
            order = Order.STOP_AT_CALL, directive.stop_call
        else:
            order = Order.HOLD_CALLS if directive.wants_stop else Order.CARRY_ON, 0
        if order != self._order:
            self._order = order
            for rank in self._ranks:
                if rank.alive and rank.stop_calls.asks:
                    self.tell(rank)

    def _warn(self, warning: LimitWarning, now: float) -> None:
        """Again and again, since a rank that is still importing has no handler yet."""
        self._next_warning = now + IDLE_POLL / 2
        for rank in self._ranks:
            if rank.alive and rank.status is None and rank.stop_calls.limit_warning != warning:
                self._emit(WarnRank(rank.local_rank, warning))

    @property
    def heeds_warning(self) -> bool:
        calls = (rank.stop_calls for rank in self._ranks)
        return any(each.warned and (each.asks or each.has_handler) for each in calls)

    def tell(self, rank: RankState) -> None:
        self._emit(OrderRank(rank.local_rank, *self._order))

    @property
    def furthest_call(self) -> int | None:
        """None until every rank that may still call has answered."""
        asking = [rank for rank in self._ranks if rank.stop_calls.asks]
        silent = (rank for rank in asking if rank.stop_calls.made is None)
        if self._order[0] is Order.CARRY_ON or any(
            each.alive and each.status is None for each in silent
        ):
            return None
        return max((rank.stop_calls.made or 0 for rank in asking), default=0)
