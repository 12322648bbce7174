"""The guard: the parent of a node's ranks, and the heir of all their orphans.

So a process is the job's if and only if it descends from the guard, whatever it does to its
session or its environment. If the agent is killed, the guard ends them all and tells the head. A
guard beside the ranks was rejected: once the agent is dead, nothing ties a daemon to the job.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time

from safelaunch_agent.runtime import guard_messages as messages
from safelaunch_agent.runtime import linux

SWEEP_POLL = 0.05


class Guard:
    def __init__(self, link: socket.socket, console_fd: int, keep_descendants: bool) -> None:
        self._link = link
        self._console_fd = console_fd
        self._keep_descendants = keep_descendants
        self._ranks: dict[int, subprocess.Popen[bytes]] = {}
        self._last_words: messages.SetLastWords | None = None

    def serve(self, signals: int) -> None:
        while True:
            ready, _, _ = select.select([signals, self._link.fileno()], [], [])
            if signals in ready:
                for number in os.read(signals, 256):
                    if number != signal.SIGCHLD:  # a rank means the launcher by its parent
                        self._tell(messages.GotSignal(number))
                self._reap()
            if self._link.fileno() in ready:
                try:
                    request, descriptors = messages.receive(self._link, messages.Request)
                except EOFError:
                    self._clean_up_for_agent()
                    return
                match request:
                    case messages.Spawn():
                        self._spawn(request, *descriptors)
                    case messages.SetLastWords():
                        self._last_words = request
                    case messages.Farewell():
                        return

    def _spawn(self, request: messages.Spawn, stdout: int, stderr: int) -> None:
        guard = os.getpid()

        def prepare() -> None:
            linux.signal_at_parents_death(signal.SIGKILL, guard)
            if request.cpus:
                os.sched_setaffinity(0, request.cpus)

        try:
            rank = subprocess.Popen(
                request.argv,
                env={**os.environb, **request.environment},
                stdout=stdout,
                stderr=stderr,
                pass_fds=[self._console_fd] if request.shares_console else [],
                start_new_session=True,
                preexec_fn=prepare,
            )
        except (OSError, subprocess.SubprocessError) as error:
            self._tell(messages.Spawned(None, str(error)))
        else:
            self._ranks[rank.pid] = rank
            self._tell(messages.Spawned(rank.pid))
        finally:
            os.close(stdout)
            os.close(stderr)

    def _reap(self) -> bool:
        """Whether any child is left."""
        try:
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if rank := self._ranks.pop(reaped[0], None):
                    rank.returncode = os.waitstatus_to_exitcode(reaped[1])
                    self._tell(messages.Exited(rank.pid, rank.returncode))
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
            return [each for each in found if each.pid in self._ranks or not self._keep_descendants]

        with last_words.announce(self._last_words):
            sweeper = descendants.Sweeper(time.monotonic())
            while self._reap() and (self._ranks or not self._keep_descendants):
                if sweeper.step(doomed(), time.monotonic()):
                    break
                time.sleep(SWEEP_POLL)


def main() -> None:
    link_fd, console_fd, keep_descendants, folder = sys.argv[1:]
    linux.adopt_orphans()
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in linux.not_ignored([signal.SIGCHLD, *linux.TREE_SIGNALS]):
        signal.signal(number, lambda *_: None)  # not "ignore", which the ranks would inherit
    signal.pthread_sigmask(signal.SIG_UNBLOCK, linux.TREE_SIGNALS)
    try:
        link = socket.socket(fileno=int(link_fd))
        Guard(link, int(console_fd), keep_descendants == "True").serve(signals)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # the agent waits for this, and finalising takes longer than all the rest
