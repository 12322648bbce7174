"""Follows the store's process, on the node that hosts it."""

from collections.abc import Callable

from safelaunch_agent.model.events import StoreEvent, StoreSeen
from safelaunch_agent.model.instructions import CloseStore, KillStore, OpenStore, StoreInstruction


class StoreWatch:
    def __init__(
        self,
        limit: float,
        emit: Callable[[StoreInstruction], None],
        on_loss: Callable[[str], None],
    ) -> None:
        self._limit = limit
        self._emit = emit
        self._on_loss = on_loss
        self.is_open = False
        self._closing = self._is_lost = False
        self._stopped_since: float | None = None

    def open(self) -> None:
        self.is_open, self._closing, self._is_lost = True, False, False
        self._emit(OpenStore())

    def close(self) -> None:
        if not self._closing:
            self._closing = True
            self._emit(CloseStore())

    def hear(self, event: StoreEvent, now: float) -> None:
        if isinstance(event, StoreSeen):
            self._stopped_since = now if event.stopped else None
        else:
            self.is_open = False
            self._lose(event.how)

    def check(self, now: float) -> None:
        """A stopped store would leave every rank in its init, with nobody to blame."""
        if self._stopped_since is not None and now - self._stopped_since >= self._limit:
            self._lose(f"was stopped by a signal for {self._limit:g} s")
            self._emit(KillStore())

    def _lose(self, how: str) -> None:
        """Only the first loss is news: we kill a store that is stopped."""
        if not self._is_lost:
            self._on_loss(f"the store's process {how}")
        self._stopped_since, self._is_lost = None, True
