"""Follows the store's process, for whoever hosts it: the head, or under `--recover` node rank 0."""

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
        self._closing = False
        self._stopped_since: float | None = None

    def open(self) -> None:
        self.is_open, self._closing = True, False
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
        self._stopped_since = None
        self._on_loss(f"the store's process {how}")
