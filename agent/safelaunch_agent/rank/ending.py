"""The rank's side of the ending: returned, barrier, destroy, settle, finalise."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

from safelaunch_agent.protocol.rank_messages import (
    STACK_SIGNAL_OFFSET,
    Arrived,
    Destroyed,
    Finalizing,
    Order,
    RankConfig,
    Returned,
    ScriptError,
)
from safelaunch_agent.rank import errors, exit_status, flush, settle
from safelaunch_agent.rank.groups import Groups
from safelaunch_agent.rank.link import Link
from safelaunch_agent.rank.stop_request import StopRequest
from safelaunch_agent.rank.waits import WaitFinder

DESTROY_TIMEOUT = 10.0
STOP_WAITING_SIGNAL = signal.SIGRTMIN + STACK_SIGNAL_OFFSET + 1


class StoppedWaiting(BaseException):
    """Raised in the main thread, to get it out of a wait that would never end."""


class Ending:
    def __init__(
        self,
        config: RankConfig,
        link: Link,
        groups: Groups,
        waits: WaitFinder,
        stop_request: StopRequest,
    ) -> None:
        self._config = config
        self._link = link
        self._groups = groups
        self._waits = waits
        self._stop_request = stop_request
        self.status: int | None = None
        self.joining_threads = False
        self.at_barrier = False
        self.destroy_deadline = float("inf")
        self._destroying = False
        self._interruptible = False
        self._peers_are_gone = False

    @property
    def begun(self) -> bool:
        return self.status is not None or self._destroying

    def install(self) -> None:
        # The first thing that the interpreter calls after the script's last line.
        join_threads = threading._shutdown  # type: ignore[attr-defined]

        def report_and_join_threads() -> None:
            if self._link.inherited:
                join_threads()
                return
            self._report_return()
            with contextlib.suppress(StoppedWaiting):
                self.joining_threads = self._interruptible = True
                join_threads()
            self.joining_threads = False

        threading._shutdown = report_and_join_threads  # type: ignore[attr-defined]

    def _report_return(self) -> None:
        if self.status is None:
            self.status, error = exit_status.outcome()
            signal.signal(STOP_WAITING_SIGNAL, self._raise_stopped_waiting)
            self._link.call(
                Returned(self.status, self._summarise(error), self._stop_request.heeds_warning)
            )

    def _summarise(self, error: BaseException | None) -> ScriptError | None:
        if error is None:
            return None
        return errors.summarise(error, lambda trace: self._waits.look(False, True, trace))

    @contextlib.contextmanager
    def script_destroys(self) -> Iterator[bool]:
        """Surrounds the script's own destroy of a job-wide group. True if that would hang."""
        self._destroying = True
        try:
            self._meet(exiting=False)
            yield self._peers_are_gone
        finally:
            self._destroying = False
            self._link.call(Destroyed())

    def finish(self) -> None:
        """Runs after the script's threads and exit handlers, which may use collectives."""
        if self._link.inherited:
            return
        self._interruptible = False
        self._report_return()
        with contextlib.suppress(KeyboardInterrupt):
            if self.status == 0 and self._groups.spans_job():
                self._meet(exiting=True)
        self.destroy_deadline = time.monotonic() + DESTROY_TIMEOUT
        self._groups.destroy_for_script(let_finish=self.status == 0 and not self._peers_are_gone)
        self.destroy_deadline = float("inf")
        if self._groups.ever_initialised:
            settle.wait_for_gloo_threads()
        self._link.call(Finalizing())

    def _meet(self, exiting: bool) -> None:
        unwinding = self._summarise(exit_status.error_in_flight())
        pending = not (exiting or unwinding) and self._waits.destroy_would_wait()
        arrival = Arrived(self._groups.generation, exiting, unwinding, pending)
        self.at_barrier = True
        try:
            reply = self._link.call(arrival, self._config.barrier_timeout)
            self._peers_are_gone = reply is not None and reply.order is Order.STOP_WAITING
        finally:
            self.at_barrier = False

    def stop_waiting(self) -> None:
        """Leave the threads behind, so that the exit handlers and the finalisation still run."""
        flush.open_files()
        if self._interruptible:
            signal.pthread_kill(threading.main_thread().ident or 0, STOP_WAITING_SIGNAL)

    def _raise_stopped_waiting(self, number: int, frame: FrameType | None) -> None:
        if self._interruptible:
            report = sys.unraisablehook
            sys.unraisablehook = lambda unraisable: (
                None if unraisable.exc_type is StoppedWaiting else report(unraisable)
            )
            raise StoppedWaiting

    def exit_now(self) -> NoReturn:
        flush.open_files()
        os._exit(self.status or 0)
