"""The head's errands under `--recover`: it runs srun, and finds out what the coordinator asks."""

import asyncio
import signal
from collections.abc import Callable, Collection

from safelaunch_agent.daemon.node_watch import NodeWatch
from safelaunch_agent.daemon.stop_signals import StopSignals
from safelaunch_agent.model.events import CoordinatorEvent, StepEnded
from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.model.notices import Sayer
from safelaunch_agent.model.timeouts import LAST_MOMENT
from safelaunch_agent.model.wording import exit_code
from safelaunch_agent.process.srun_shepherd import HeldShepherd
from safelaunch_agent.system import helpers
from safelaunch_agent.system.signals import start_child
from safelaunch_agent.system.tasks import first_of, in_thread, spawn, wait_at_most


class RecoveryHead:
    def __init__(
        self,
        spec: JobSpec,
        known_bad: Callable[[], Collection[str]],
        post: Callable[[CoordinatorEvent], None],
        say: Sayer,
    ) -> None:
        recovery = spec.recovery
        assert recovery and recovery.step
        self._post = post
        self._nodes = NodeWatch(spec, known_bad, post, say)
        self._timeouts = spec.timeouts
        self._step_ended = asyncio.Event()
        self._shepherd: HeldShepherd | None = None
        # If we die, it passes an INT on. On a TERM it would kill the agents before they requeued.
        self._srun = start_child(recovery.step.argv, recovery.step.environment, signal.SIGINT)
        helpers.pids.add(self._srun.pid)
        spawn(self._await_step())
        self._polling = spawn(self._nodes.run())

    def ask_slurm(self) -> None:
        spawn(self._nodes.ask_until_answered())

    def note_join(self) -> None:
        """By then srun has started its shepherd."""
        if self._shepherd is None and not self._step_ended.is_set():
            self._shepherd = HeldShepherd(self._srun.pid)
            helpers.pids.add(self._shepherd.wakers_pid)

    def note_hang_up(self) -> None:
        self._nodes.look_soon()  # for the administrator's reason

    async def end_step(self, all_left_in_order: bool, stops: StopSignals) -> None:
        """srun carries the agents' last output, but would wait for ever for one that is lost."""
        self._polling.cancel()
        if self._shepherd:
            self._shepherd.release()
        patience = self._timeouts.last_straggler if all_left_in_order else LAST_MOMENT
        if not await first_of(wait_at_most(self._step_ended, patience), stops.soon_after_late()):
            self._srun.kill()  # its shepherd then cancels the step
            await self._step_ended.wait()

    async def _await_step(self) -> None:
        returncode = await in_thread(self._srun.wait)
        self._step_ended.set()
        if self._shepherd:
            self._shepherd.release_soon()
        self._post(StepEnded(exit_code(returncode)))
