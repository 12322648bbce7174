"""Stop signals, for the agent's waits before and after its state machine's life."""

import asyncio
import math
import signal
import time

from safelaunch_agent.model.events import Signalled
from safelaunch_agent.model.signals import SAME_SIGNAL_WITHIN
from safelaunch_agent.model.timeouts import LAST_MOMENT


class StopSignals:
    def __init__(self) -> None:
        self.first: asyncio.Future[Signalled] = asyncio.Future()
        # One that has come after the verdict. The one that caused it leaves the last waits whole.
        self.late = asyncio.Event()
        self._expects_term_until = -math.inf

    def hear(self, event: Signalled, has_verdict: bool) -> None:
        now, is_term = time.monotonic(), event.number == signal.SIGTERM
        if has_verdict and not (is_term and now < self._expects_term_until):
            self.late.set()
        if not self.first.done():
            self.first.set_result(event)
            if is_term:  # SLURM sends two for one request
                self._expects_term_until = max(self._expects_term_until, now + SAME_SIGNAL_WITHIN)

    def note_requeue(self) -> None:
        """It brings a SIGTERM, which may have come already, and is nobody's wish for haste."""
        self._expects_term_until = math.inf
        self.late.clear()

    async def soon_after_first(self) -> None:
        await asyncio.shield(self.first)
        await asyncio.sleep(LAST_MOMENT)

    async def soon_after_late(self) -> None:
        await self.late.wait()
        await asyncio.sleep(LAST_MOMENT)
