"""The rank's side of the ending: returned, barrier, destroy, settle, finalise."""

import _thread
import contextlib
import faulthandler
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

from safelaunch_agent.model.rank_messages import (
    Arrived,
    Destroyed,
    Finalizing,
    Order,
    RankConfig,
    Returned,
    ScriptError,
)
from safelaunch_agent.rank import background, hooks, progress
from safelaunch_agent.rank.ending import errors, exit_status, flush, late_errors, settle
from safelaunch_agent.rank.evidence.waits import WaitFinder
from safelaunch_agent.rank.groups.default_group import Groups
from safelaunch_agent.rank.link.agent_link import AgentLink
from safelaunch_agent.rank.link.stop_request import StopRequest

DESTROY_TIMEOUT = 10.0
STOP_WAITING_SIGNAL = signal.SIGRTMIN + 8  # the one before it takes stacks


class StoppedWaiting(BaseException):
    """Raised in the main thread, to get it out of a wait that would never end."""


class Ending:
    def __init__(
        self,
        config: RankConfig,
        link: AgentLink,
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
        self._has_stopped_waiting = False
        self._peers_are_gone = False
        self._abandoned: AbandonedThreads | None = None

    @property
    def begun(self) -> bool:
        return self.status is not None or self._destroying

    def install(self) -> None:
        hooks.add(hooks.Hook.JOIN_THREADS, self._report_and_join_threads)

    def _report_and_join_threads(self, join_threads: Callable[[], None]) -> None:
        """The first thing that the interpreter calls after the script's last line."""
        # multiprocessing calls it too, in a child whose exit code is still to come.
        caller = sys._getframe(1).f_back
        if self._link.inherited or (caller and caller.f_code.co_name == "_bootstrap"):
            join_threads()
            return
        with self._link.giving_up_on_error():
            self._report_return()
        try:
            self.joining_threads = self._interruptible = True
            join_threads()
        except StoppedWaiting:
            self._abandoned = AbandonedThreads()
            # An exit handler ends the managers, in which such a thread may wait.
            late_errors.hide_those_of("multiprocessing.managers", EOFError)
        self.joining_threads = False

    def _report_return(self) -> None:
        if self.status is None:
            self.status, error = exit_status.outcome()
            with contextlib.suppress(ValueError):  # a fork's main thread may not count as such
                signal.signal(STOP_WAITING_SIGNAL, self._raise_stopped_waiting)
            heeds, summary = self._stop_request.heeds_warning, self._summarise(error)
            self._link.call(Returned(self.status, summary, heeds, progress.has_work_left))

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
        self._interruptible = False
        if not self._link.is_open:  # nobody would bound our destroy
            return
        self._report_return()
        with contextlib.suppress(BaseException):  # a signal handler of the script's ends the wait
            if self._abandoned:
                self._abandoned.join_the_woken()
            if self._has_stopped_waiting:  # Python never finalises what a thread still refers to
                flush.close_archives()
            if self.status == 0 and self._groups.spans_job():
                _cancel_scripts_timers()
                self._meet(exiting=True)
        self.destroy_deadline = time.monotonic() + DESTROY_TIMEOUT
        self._groups.destroy_for_script(let_finish=self.status == 0 and not self._peers_are_gone)
        self.destroy_deadline = float("inf")
        if self._groups.ever_initialised:
            settle.wait_for_gloo_threads()
        _keep_handled_signals_harmless()
        self._link.call(Finalizing())

    def _meet(self, exiting: bool) -> None:
        unwinding, pending = None, None
        with self._link.giving_up_on_error():
            unwinding = self._summarise(exit_status.error_in_flight())
            pending = None if exiting or unwinding else self._waits.what_destroy_waits_for()
        arrival = Arrived(self._groups.generation, exiting, unwinding, pending)
        self.at_barrier = True
        try:
            # A peer may poll for a file that Python would have flushed by now, as it exits.
            if_slow = flush.open_files if exiting else None
            reply = self._link.call(arrival, self._config.barrier_timeout, if_slow)
            self._peers_are_gone = reply is not None and reply.order is Order.STOP_WAITING
        finally:
            self.at_barrier = False

    def stop_waiting(self) -> None:
        """Leave the threads behind, so that the exit handlers and the finalisation still run."""
        self._has_stopped_waiting = True
        flush.open_files()
        if self._interruptible:
            signal.pthread_kill(background.main_ident, STOP_WAITING_SIGNAL)

    def _raise_stopped_waiting(self, number: int, frame: FrameType | None) -> None:
        if self._interruptible:
            late_errors.hide(lambda failure: failure.exc_type is StoppedWaiting)
            raise StoppedWaiting

    def exit_now(self) -> NoReturn:
        flush.open_files()
        closed = _thread.allocate_lock()
        closed.acquire()

        def close() -> None:
            flush.close_archives()
            closed.release()

        with contextlib.suppress(RuntimeError):  # some Pythons start no thread as they exit
            background.start_thread(close)  # a stuck thread may hold an archive's lock
            closed.acquire(timeout=DESTROY_TIMEOUT)
        os._exit(self.status or 0)


def _cancel_scripts_timers() -> None:
    """Under torchrun the process would be gone before its own watchdog fires."""
    signal.setitimer(signal.ITIMER_REAL, 0)
    faulthandler.cancel_dump_traceback_later()


def _keep_handled_signals_harmless() -> None:
    """Python drops the script's handlers before it closes its files, and SLURM may signal twice."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        if callable(signal.getsignal(number)):
            with contextlib.suppress(ValueError):  # a fork's main thread may not count as such
                signal.signal(number, signal.SIG_IGN)


class AbandonedThreads:
    """The threads that we have stopped waiting for, which an exit handler may yet wake."""

    def __init__(self) -> None:
        others = (each for each in threading.enumerate() if each is not threading.main_thread())
        self._sleeps = {each: _sleep_of(each) for each in others if not each.daemon}

    def join_the_woken(self) -> None:
        """The finalisation would end them in the middle of their work."""
        for thread, sleep in self._sleeps.items():
            if _sleep_of(thread) != sleep:
                thread.join()


def _sleep_of(thread: threading.Thread) -> list[bytes]:
    """The kernel's view, which changes before the thread has had a CPU or the GIL."""
    with (
        contextlib.suppress(OSError),
        io.FileIO(f"/proc/self/task/{thread.native_id}/status") as file,
    ):
        lines = file.readall().splitlines()
        return [line for line in lines if line.startswith((b"State", b"voluntary"))]
    return []
