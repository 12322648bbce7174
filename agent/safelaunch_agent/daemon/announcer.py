"""Passes a job's events to `--on-event`, and its history to disk. Neither can hold the job up."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from safelaunch_agent.daemon.stop_signals import StopSignals
from safelaunch_agent.model import history_summary, job_history
from safelaunch_agent.model.incidents import Verdict
from safelaunch_agent.model.job_history import AllocationBegan, AnyEntry, JobEnded
from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.model.notices import Sayer, warning
from safelaunch_agent.model.report import JobEvent, root_cause_of
from safelaunch_agent.model.timeouts import LAST_MOMENT
from safelaunch_agent.model.wording import counted
from safelaunch_agent.output import history_folder
from safelaunch_agent.output.event_command import EventCommand
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import InOrder, first_of, in_thread, spawn

LAST_WAIT = 10.0
IN_TURN = 3.0  # of that; then the last event no longer waits for those before it


class Announcer:
    def __init__(self, spec: JobSpec, stops: StopSignals, say: Sayer) -> None:
        self._stops = stops
        self._say = say
        self._job = spec.slurm_job.id if spec.slurm_job else spec.rendezvous.run_id
        self._requeues = spec.slurm_job.requeues if spec.slurm_job else 0
        self._on_event = spec.on_event
        self._unsent: deque[JobEvent] = deque()
        self._runners = [EventCommand(spec.on_event)] if spec.on_event else []
        self._spec = spec
        keeper = spec.recovery or spec.slurm_job
        self._folder = Path(keeper.history_folder) if keeper else None
        self.history: list[AnyEntry] = list(spec.recovery.past) if spec.recovery else []
        self._commands, self._writes = InOrder(), InOrder()
        # Only --recover needs its history. Any other job must not be bothered for it.
        self._has_complained = not spec.recovery

    @property
    def bad_nodes(self) -> dict[str, str]:
        return job_history.bad_nodes(self.history)

    def stamp(self, event: JobEvent) -> JobEvent:
        return replace(event, job=self._job, time=time.time())

    def note_start(self) -> None:
        if not self._spec.recovery:  # which has opened its history before
            command = self._spec.command
            words = command.arguments if command.is_python else command.program + command.arguments
            self.record(AllocationBegan(history_folder.as_text(words), HOST))
        if self._folder:
            spawn(in_thread(history_folder.prune, self._folder.parent))

    def announce(self, event: JobEvent) -> None:
        if self._runners:
            self._unsent.append(self.stamp(event))
            self._commands.add(partial(self._run, self._runners[0], self._unsent.popleft))

    def record(self, entry: AnyEntry) -> None:
        if self._folder:
            # The times give the order, and a wall clock may stand still or be set back.
            now = max([time.time(), *(last.time + 1e-6 for last in self.history[-1:])])
            self.history.append(replace(entry, time=now, requeues=self._requeues))
            self._writes.add(partial(self._write, self._folder, self.history[-1]))

    def note_requeue(self, why: str, verdict: Verdict) -> None:
        cause = root_cause_of(verdict.root_cause)
        self.announce(
            JobEvent("requeue", f"the job is requeued: {why}", cause, tuple(self.bad_nodes))
        )

    def note_end(self, verdict: Verdict) -> None:
        self.record(JobEnded(verdict.outcome, verdict.exit_code))
        cause, text = root_cause_of(verdict.root_cause), verdict.describe().partition("\n")[0]
        self.announce(JobEvent("end", text, cause, tuple(self.bad_nodes), verdict.exit_code))

    def in_brief(self) -> str:
        return history_summary.in_brief(self._job, self.history) if self._spec.recovery else ""

    async def catch_up(self) -> None:
        """Before a requeue, whose SIGTERM would hit the command. A slow disk must not cost it."""
        await asyncio.gather(self._writes.finish(LAST_MOMENT), self._finish_commands())

    async def finish(self) -> None:
        await asyncio.gather(self._finish_writes(), self._finish_commands())

    async def _finish_writes(self) -> None:
        if not self._spec.recovery:
            await self._writes.finish(LAST_MOMENT)
        elif not await first_of(self._writes.finish(LAST_WAIT), self._stops.soon_after_late()):
            self._say(warning(f"the history in {self._folder} is incomplete, as its disk hangs"))

    async def _finish_commands(self) -> None:
        if not self._on_event:
            return
        await first_of(self._commands.finish(IN_TURN), self._stops.late.wait())
        # The last event says how the job has ended, so it is the one that must not be lost.
        self._runners.append(second_runner := EventCommand(self._on_event))
        beside = InOrder()
        beside.add(partial(self._run, second_runner, self._unsent.pop))

        async def both_finish() -> bool:
            waits = (each.finish(LAST_WAIT - IN_TURN) for each in (self._commands, beside))
            return all(await asyncio.gather(*waits))

        if not await first_of(both_finish(), self._stops.soon_after_late()):
            self._kill_commands(self._on_event)

    def _kill_commands(self, command: str) -> None:
        """A later event still runs: after a requeue that SLURM has refused, `end` follows."""
        why = (
            "was told to stop"
            if self._stops.late.is_set()
            else f"has waited {LAST_WAIT:g} s for it"
        )
        unsent = f"; it never got {counted(len(self._unsent), 'event')}" if self._unsent else ""
        self._say(warning(f"--on-event was killed, as the job {why}{unsent}"))
        runners = self._runners
        self._unsent.clear()
        self._runners, self._unsent, self._commands = [EventCommand(command)], deque(), InOrder()
        for runner in runners:
            runner.kill()

    def _run(self, runner: EventCommand, take: Callable[[], JobEvent]) -> None:
        try:
            event = take()
        except IndexError:  # it has gone out of turn, or been given up
            return
        if (trouble := runner.run(event)) and runner in self._runners:
            self._say(warning(f"--on-event {trouble}, for the event {event.event!r}"))

    def _write(self, folder: Path, entry: AnyEntry) -> None:
        try:
            history_folder.write(folder, entry)
        except OSError as error:
            if not self._has_complained:
                self._say(warning(f"cannot write the history in {folder}: {error.strerror}"))
            self._has_complained = True
