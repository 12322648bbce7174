"""The guard: the parent of a node's ranks, and the heir of all their orphans.

So a process is the job's if and only if it descends from the guard, whatever it does to its
session or its environment. If the agent is killed, the guard ends them all and tells the head. A
guard beside the ranks was rejected: once the agent is dead, nothing ties a daemon to the job.
"""

import contextlib
import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
import time

import msgspec

from safelaunch_agent.runtime import guard_messages as messages
from safelaunch_agent.runtime import linux

SWEEP_POLL = 0.05


class Guard:
    def __init__(self, config: messages.GuardConfig) -> None:
        self._config = config
        self._link = socket.socket(fileno=config.link_fd)
        self._ranks: dict[int, subprocess.Popen[bytes] | None] = {}
        self._last_words: messages.SetLastWords | None = None
        self._signals, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def serve(self) -> None:
        """Ends the process, unless a subclass raises an exception in a fork."""
        linux.adopt_orphans()
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        for number in linux.not_ignored([signal.SIGCHLD, *linux.TREE_SIGNALS]):
            signal.signal(number, lambda *_: None)  # not "ignore", which the ranks would inherit
        signal.pthread_sigmask(signal.SIG_UNBLOCK, linux.TREE_SIGNALS)
        while self._take_turn():
            pass
        shutil.rmtree(self._config.folder, ignore_errors=True)
        os._exit(0)  # the agent waits for this, and finalising takes longer than all the rest

    def _take_turn(self) -> bool:
        ready, _, _ = select.select([self._signals, self._link.fileno()], [], [])
        if self._signals in ready:
            for number in os.read(self._signals, 256):
                if number != signal.SIGCHLD:  # a rank means the launcher by its parent
                    self._tell(messages.GotSignal(number))
            self._reap()
        if self._link.fileno() not in ready:
            return True
        try:
            request, descriptors = messages.receive(self._link, messages.Request)
        except EOFError:
            self._clean_up_for_agent()
            return False
        if isinstance(request, messages.SetLastWords):
            self._last_words = request
        elif not isinstance(request, messages.Farewell):
            try:
                self._tell(messages.Spawned(self._start(request, descriptors)))
            except (OSError, subprocess.SubprocessError) as error:
                self._tell(messages.Spawned(None, str(error)))
            for descriptor in descriptors:
                os.close(descriptor)
        return not isinstance(request, messages.Farewell)

    def _start(self, request: messages.Spawn | messages.ForkStore, descriptors: list[int]) -> int:
        assert isinstance(request, messages.Spawn)
        guard = os.getpid()
        rank = subprocess.Popen(
            request.argv,
            env={**os.environb, **request.environment},
            stdout=descriptors[0],
            stderr=descriptors[1],
            pass_fds=[self._config.console_fd] if request.shares_console else [],
            preexec_fn=lambda: become_rank(request, guard),
        )
        self._ranks[rank.pid] = rank
        return rank.pid

    def _reap(self) -> bool:
        """Whether any child is left."""
        try:
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                pid, returncode = reaped[0], os.waitstatus_to_exitcode(reaped[1])
                if pid in self._ranks:
                    if rank := self._ranks.pop(pid):
                        rank.returncode = returncode  # or `subprocess` would wait for it again
                    self._tell(messages.Exited(pid, returncode))
        except ChildProcessError:
            self._tell(messages.Childless())
            return False
        return True

    def _tell(self, notice: messages.Notice) -> None:
        with contextlib.suppress(OSError):
            messages.send(self._link, notice)

    def _clean_up_for_agent(self) -> None:
        # Imported only now, which keeps the guard of a healthy job small and quick to start.
        from safelaunch_agent.runtime import descendants, last_words

        def doomed() -> list[descendants.Process]:
            found = descendants.below(os.getpid())
            return [
                each
                for each in found
                if each.pid in self._ranks or not self._config.keep_descendants
            ]

        with last_words.announce(self._last_words):
            sweeper = descendants.Sweeper(time.monotonic())
            while self._reap() and (self._ranks or not self._config.keep_descendants):
                if sweeper.step(doomed(), time.monotonic()):
                    break
                time.sleep(SWEEP_POLL)


def become_rank(request: messages.Spawn, guard: int) -> None:
    os.setsid()
    linux.signal_at_parents_death(signal.SIGKILL, guard)
    if request.cpus:
        os.sched_setaffinity(0, request.cpus)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (request.descriptor_limit, hard))


def main() -> None:
    Guard(msgspec.json.decode(sys.argv[1], type=messages.GuardConfig)).serve()
