"""Makes `stop_requested()` turn true on the same call on every rank, with no collective.

Each rank says how many calls it has made, and holds its next one. The head names the call after the
furthest, and all go on. A rank that has yet to make its first call asks before it does.
"""

import signal
from collections.abc import Callable, Sequence

from safelaunch_agent.model.instructions import NodeInstruction, OrderRank
from safelaunch_agent.model.messages import Directive
from safelaunch_agent.model.rank_messages import Order
from safelaunch_agent.model.rank_state import RankState


class StopAgreement:
    def __init__(self, ranks: Sequence[RankState], emit: Callable[[NodeInstruction], None]) -> None:
        self._ranks = ranks
        self._emit = emit
        self._order: tuple[Order, int] = Order.CARRY_ON, 0

    def advance(self, directive: Directive) -> None:
        for rank in self._ranks if signal.SIGUSR1 in directive.signals else ():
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
