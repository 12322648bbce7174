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
import subprocess
import time
from typing import TYPE_CHECKING

from safelaunch_agent.model.lease import GuardsLease
from safelaunch_agent.model.timeouts import POLL
from safelaunch_agent.process import guard_messages as messages
from safelaunch_agent.system import clock, helpers, linux
from safelaunch_agent.system.signals import CaughtSignals

if TYPE_CHECKING:
    from psutil import Process

LOOK_INTERVAL = 0.25


class GuardProcess:
    def __init__(self) -> None:
        self._config, self._link = helpers.connect(messages.GuardConfig, messages.GuardRequest)
        self._ranks: dict[int, subprocess.Popen[bytes] | None] = {}
        self._head_address: messages.HeadAddress | None = None
        self._lease: GuardsLease | None = None
        self._killed: set[int] = set()
        # Kept from the start, since the modules of `--preload` may change ours.
        self._variables = dict(os.environb)
        self._working_folder: str | None = None

    def serve(self) -> None:
        """Ends the process, unless a subclass raises an exception in a fork."""
        linux.adopt_orphans()
        self._signals = CaughtSignals(linux.TREE_SIGNALS)
        while self._take_turn():
            pass
        for folder in self._config.folders:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)  # the agent waits for this, and finalising takes longer than all the rest

    def _take_turn(self) -> bool:
        if self._lease and clock.now() >= self._lease.end:
            self._enforce_lease()
        timeout = LOOK_INTERVAL if self._lease else None
        signals, link = self._signals.fileno(), self._link.socket.fileno()
        ready, _, _ = select.select([signals, link], [], [], timeout)
        if signals in ready:
            for number in self._signals.take():  # a rank means the launcher by its parent
                self._link.send(messages.GotSignal(number))
            self._reap()
        if link not in ready:
            return True
        try:
            request, descriptors = self._link.receive_with_descriptors()
        except EOFError:
            self._clean_up_for_agent()
            return False
        if isinstance(request, messages.HeadAddress):
            self._head_address = request
        elif isinstance(request, messages.StillHere):
            self._lease = self._lease or GuardsLease()
            self._lease.renew(request.clock, request.confirmed, request.length, clock.now())
        elif not isinstance(request, messages.CleanExit):
            try:
                self._link.send(messages.Spawned(self._start(request, descriptors)))
            except (OSError, subprocess.SubprocessError) as error:
                self._link.send(messages.Spawned(None, str(error)))
            for descriptor in descriptors:
                os.close(descriptor)
        return not isinstance(request, messages.CleanExit)

    def _enforce_lease(self) -> None:
        """A frozen agent cannot, and nothing of the job must run beside the next attempt."""
        if self._ranks.keys() - self._killed:
            self._link.send(messages.LeaseEnded())
        self._kill_ranks()
        from safelaunch_agent.process import descendants

        descendants.Sweeper(0, kill_now=True).step(self._doomed(), 0)

    def _kill_ranks(self) -> None:
        """Before any import, which on a busy file system takes longer than the head waits."""
        self._killed = set(self._ranks)
        for pid in self._ranks:  # not yet reaped, and each the leader of its group
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)

    def _doomed(self) -> "list[Process]":
        from safelaunch_agent.probes import process_tree

        found = process_tree.below(os.getpid())
        keeps = self._config.keep_descendants
        return [each for each in found if each.pid in self._ranks or not keeps]

    def _start(self, request: messages.Spawn | messages.ForkStore, descriptors: list[int]) -> int:
        assert isinstance(request, messages.Spawn)
        guard = os.getpid()
        rank = subprocess.Popen(
            request.argv,
            env=self._variables | request.environment,
            cwd=self._working_folder,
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
                    self._link.send(messages.Exited(pid, returncode))
        except ChildProcessError:
            self._link.send(messages.Childless())
            return False
        return True

    def _clean_up_for_agent(self) -> None:
        if is_leased := bool(self._lease and self._lease.applies):
            self._kill_ranks()
        # Imported only now, which keeps the guard of a healthy job small and quick to start.
        from safelaunch_agent.net import agent_killed
        from safelaunch_agent.process import descendants

        to = self._head_address
        announcing = to and agent_killed.announce(to.head, to.node_id, to.keys)
        with announcing or contextlib.nullcontext(lambda: None) as say_still_at_work:
            sweeper = descendants.Sweeper(time.monotonic(), kill_now=is_leased)
            while self._reap() and (self._ranks or not self._config.keep_descendants):
                if sweeper.step(self._doomed(), time.monotonic()):
                    break
                say_still_at_work()
                time.sleep(POLL)


def become_rank(request: messages.Spawn, guard: int) -> None:
    os.setsid()
    linux.signal_at_parents_death(signal.SIGKILL, guard)
    if request.cpus:
        os.sched_setaffinity(0, request.cpus)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (request.descriptor_limit, hard))


def main() -> None:
    GuardProcess().serve()
