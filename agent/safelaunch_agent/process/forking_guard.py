"""The guard under `--preload`: it imports the modules once, and forks the ranks and the store.

It runs inside the `sitecustomize` of the very command that a rank would be started with. A fork
only has to return from there, and the interpreter goes on to run the script by itself.
"""

import contextlib
import os
import signal
import sys
import threading
import traceback

from safelaunch_agent.model.wording import printable
from safelaunch_agent.process import guard_messages as messages
from safelaunch_agent.process import store_process
from safelaunch_agent.process.guard_process import GuardProcess, become_rank
from safelaunch_agent.process.preload.loading import Preloaded, Refusal
from safelaunch_agent.rank.startup import parts  # noqa: F401  # or each fork would import it
from safelaunch_agent.system import linux


class _IsRank(BaseException):
    """Takes a fork out of the guard's loop."""


class ForkingGuard(GuardProcess):
    def load(self) -> None:
        # A subprocess that a module starts must not hold these open.
        for descriptor in (self._config.console_fd, self._config.lifeline_fd):
            os.set_inheritable(descriptor, False)
        linux.adopt_orphans()  # or a daemon that a module starts would go unseen
        self._unfit: str | None = None  # why this attempt's ranks cannot be forks
        with contextlib.suppress(OSError):
            self._working_folder = os.getcwd()
        try:
            self._preloaded = Preloaded(self._config.preload)
        except Refusal as refusal:
            self._link.send(messages.Loaded(printable(str(refusal))))
            os._exit(1)
        # Not `gc.freeze()`: forks would exit sooner, but leave `__main__`'s files unflushed.
        self._link.send(messages.Loaded())

    def _start(self, request: messages.Spawn | messages.ForkStore, descriptors: list[int]) -> int:
        if isinstance(request, messages.ForkStore):
            return self._fork_store(request, descriptors)
        if request.fresh or not self._may_fork(request):
            return super()._start(request, descriptors)
        guard = os.getpid()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, linux.TREE_SIGNALS)
        try:
            if pid := os.fork():
                self._ranks[pid] = None
                return pid
            self._become_rank(request, descriptors, guard)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        raise _IsRank

    def _may_fork(self, request: messages.Spawn) -> bool:
        if request.begins_attempt:
            self._unfit = self._preloaded.unfit_for_attempt(request)
        if reason := self._preloaded.unfit_for_rank(request) or self._unfit:
            self._link.send(messages.NotForked(printable(reason)))
        return not reason

    def _become_rank(self, request: messages.Spawn, streams: list[int], guard: int) -> None:
        try:
            become_rank(request, guard)
            self._let_go(keep_console=request.shares_console)
            for target, stream in enumerate(streams, 1):
                os.dup2(stream, target)
                os.close(stream)
            sys.orig_argv = list(map(os.fsdecode, request.argv))
            if count := request.script_arguments:
                sys.argv[-count:] = sys.orig_argv[-count:]
            self._preloaded.make_own(request)
            # Before Python 3.13 a fork's main thread keeps the id of its parent's.
            vars(threading.main_thread())["_native_id"] = os.getpid()
        except Exception:  # it must never go on as a second guard
            traceback.print_exc()
            os._exit(1)

    def _fork_store(self, request: messages.ForkStore, descriptors: list[int]) -> int:
        """By way of a child that ends at once, so that the agent inherits it and not we."""
        reader, writer = os.pipe()
        linux.adopt_orphans(False)
        try:
            if not (child := os.fork()):
                try:
                    signal.pthread_sigmask(signal.SIG_BLOCK, linux.TREE_SIGNALS)
                    if store := os.fork():
                        os.write(writer, str(store).encode())
                    else:
                        self._become_store(request, *descriptors)
                finally:
                    os._exit(1)
            os.waitpid(child, 0)
            os.write(writer, b" ")
            if not (pid := os.read(reader, 32).strip()):
                raise OSError("the fork failed")
            return int(pid)
        finally:
            linux.adopt_orphans()
            os.close(reader)
            os.close(writer)

    def _become_store(self, request: messages.ForkStore, listener: int, lifeline: int) -> None:
        os.setsid()
        self._let_go(keep_console=False)
        store_process.serve(store_process.StoreConfig(request.patience, listener, lifeline))

    def _let_go(self, keep_console: bool) -> None:
        self._signals.close()
        self._link.socket.close()
        os.close(self._config.lifeline_fd)
        if not keep_console:
            os.close(self._config.console_fd)


def serve() -> None:
    """Returns only in a new rank."""
    guard = ForkingGuard()
    guard.load()
    with contextlib.suppress(_IsRank):
        guard.serve()
