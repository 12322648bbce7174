"""The rank's side of `stop_requested()`; `node/stop_agreement.py` has the idea."""

import contextlib
import signal
import threading
from types import FrameType

from safelaunch_agent.model.rank_messages import AsksForStop, CallsMade, Order, OrderMessage, Warned
from safelaunch_agent.rank.link.agent_link import AgentLink


class StopRequest:
    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._changed = threading.Condition()
        self._asked = self._holding = False
        self._calls = 0
        self._stop_call: int | None = None

    def expect_warning(self) -> None:
        if signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # in a thread; then the agent withholds it
                signal.signal(signal.SIGUSR1, self._on_warning)

    def _on_warning(self, number: int, frame: FrameType | None) -> None:
        self._link.post(Warned())

    def poll(self) -> bool:
        if self._link.inherited:
            return False
        if not self._asked:
            self._asked = True
            if reply := self._link.call(AsksForStop()):
                self.obey(reply)
        with self._changed:
            self._changed.wait_for(lambda: self._stop_call or not self._holding)
            self._calls += 1
            return self._is_true

    def obey(self, message: OrderMessage) -> None:
        with self._changed:
            self._holding |= message.order is Order.HOLD_CALLS
            self._stop_call = self._stop_call or message.call or None
            self._changed.notify_all()
            if message.order is Order.HOLD_CALLS:
                self._link.post(CallsMade(self._calls))

    def release(self) -> None:
        """For when no more orders can come."""
        with self._changed:
            self._holding = False
            self._changed.notify_all()

    @property
    def _is_true(self) -> bool:
        return self._stop_call is not None and self._calls >= self._stop_call

    @property
    def heeds_warning(self) -> bool:
        """Otherwise a script that ends after a warning has simply finished."""
        deaf = (signal.SIG_DFL, signal.SIG_IGN, self._on_warning)
        # With sigwait() or a signalfd, it is blocked, and taken without a handler.
        taken = signal.pthread_sigmask(signal.SIG_BLOCK, ()) - signal.sigpending()
        has_handler = signal.getsignal(signal.SIGUSR1) not in deaf
        return self._is_true or has_handler or signal.SIGUSR1 in taken
