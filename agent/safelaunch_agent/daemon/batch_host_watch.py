"""Under `--recover`, an agent without a head sees to it that the job is requeued, if need be."""

import asyncio
import contextlib
import os
import signal
from dataclasses import replace
from pathlib import Path

from safelaunch_agent.daemon.announcer import Announcer
from safelaunch_agent.daemon.requeueing import NotRequeued, Requeueing
from safelaunch_agent.daemon.stop_signals import StopSignals
from safelaunch_agent.model.events import Signalled
from safelaunch_agent.model.incidents import Cause, Incident, Verdict
from safelaunch_agent.model.job_history import AnyEntry, NodesJudged, Requeued
from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.model.notices import Sayer, warning
from safelaunch_agent.model.slurm_states import QueueState
from safelaunch_agent.model.timeouts import LAST_MOMENT
from safelaunch_agent.net import named_port
from safelaunch_agent.output import history_folder
from safelaunch_agent.recovery.requeue import (
    Duty,
    SlurmsView,
    duty_of_survivor,
    pause_between_looks,
)
from safelaunch_agent.slurm import commands
from safelaunch_agent.slurm.answers import NoAnswer, SlurmError
from safelaunch_agent.system import clock
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import first_of, in_thread, reminding, spawn, within

TURN = 2.0  # between one survivor's first look and the next one's
LAST_LOOKS = 3
LOOKS_AFTER_STOP = 3  # for each of those: a busy controller may fail one, or lag behind its signal


class _NoLongerDue(Exception):
    """Or SLURM has not answered. Another look decides."""


class BatchHostWatch:
    def __init__(self, spec: JobSpec, say: Sayer, stop: asyncio.Future[Signalled]) -> None:
        assert spec.recovery and spec.slurm_job
        self._spec = spec
        self._recovery = spec.recovery
        self._job = spec.slurm_job
        self._say = say
        self._stop = stop
        self._watching: asyncio.Task[None] | None = None
        self._sees_nodes = True

    def watch(self, silent_for: float | None = None) -> None:
        """Without `silent_for`, the head is yet to be found."""
        recovery = self._recovery
        is_elsewhere = recovery.batch_host not in ("", recovery.own_node)
        if not self._watching and is_elsewhere and commands.can_ask():
            self._watching = spawn(self._watch(silent_for))

    def stop_watching(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._watching = None

    async def wait_until_settled(self) -> None:
        """Until the job is in other hands, or has been requeued."""
        if self._watching:
            await self._watching

    @property
    def _turn(self) -> int:
        survivors = [each for each in self._recovery.nodes if each != self._recovery.batch_host]
        return survivors.index(self._recovery.own_node)

    async def _watch(self, silent_for: float | None) -> None:
        recovery, rendezvous = self._recovery, self._spec.rendezvous
        lost_at = clock.now() - (silent_for or 0.0)
        turn = self._turn
        if silent_for is None:
            await self._pause(self._spec.timeouts.heartbeat)
        await self._pause(turn * TURN)  # in turn, or each would requeue the job
        if self._stop.done():  # SLURM is ending it, and would have to kill those that still wait
            if turn >= LAST_LOOKS:
                return
            await asyncio.sleep(turn * TURN)
        awaited = f"{HOST} waits to learn from SLURM whether {recovery.batch_host} is lost"
        with reminding(self._say, awaited):
            # If the head answers, the cut was in our own line.
            looks_left = LOOKS_AFTER_STOP
            while await named_port.try_connecting(rendezvous.host, rendezvous.ports[0]):
                is_stopped, duty = self._stop.done(), await self._ask_slurm()
                if duty is Duty.REQUEUE:
                    try:
                        await self._requeue(clock.now() - lost_at)
                    except _NoLongerDue:
                        duty = Duty.WAIT
                looks_left -= is_stopped
                if duty is not Duty.WAIT or not looks_left:
                    return
                pause = pause_between_looks(turn)
                await (asyncio.sleep(TURN / 2) if is_stopped else self._pause(pause))

    async def _pause(self, seconds: float) -> None:
        await first_of(asyncio.shield(self._stop), asyncio.sleep(seconds))

    async def _ask_slurm(self) -> Duty:
        try:
            return duty_of_survivor(await in_thread(self._look))
        except NoAnswer:
            return Duty.WAIT
        except SlurmError as error:
            if not self._turn:  # all survivors meet the same error
                self._say(warning(f"cannot learn whether the batch host is lost: {error}"))
            return Duty.LEAVE

    def _look(self) -> SlurmsView:
        job, host = commands.job(self._job.id), self._recovery.batch_host
        view = SlurmsView(job.state, job.requeues != self._job.requeues, host in job.nodes)
        if view.state is QueueState.ENDING and job.shrunk and job.script_signal == signal.SIGKILL:
            return replace(view, killed_after_loss=job.end - job.shrunk)
        if duty_of_survivor(view) is Duty.WAIT and self._sees_nodes:
            try:  # SLURM calls a node silent minutes before it sets it DOWN
                return replace(view, batch_host_is_silent=commands.nodes([host])[0].is_silent)
            except SlurmError as error:
                self._sees_nodes = isinstance(error, NoAnswer)
        return view

    async def _requeue(self, waited: float) -> None:
        recovery, job = self._recovery, self._job
        deaf = StopSignals()  # a SIGTERM is now SLURM's own, for the loss or for the requeue
        host, announcer = recovery.batch_host, Announcer(self._spec, deaf, self._say)
        # The batch host may have served these files, so neither is waited for long.
        _, history = await asyncio.gather(self._open_log(), self._read_history())
        announcer.history = history or []
        bad = announcer.bad_nodes | {host: "the batch host was lost"}
        bad.pop(recovery.own_node, None)  # a head that is cut off takes the others for lost
        if history is not None:  # else the entry would clear the nodes that we do not know of
            announcer.record(NodesJudged(bad))
        verdict = Verdict(Incident(Cause.NODE_LOST, host, bad[host]))
        requeueing = Requeueing(self._spec, bad, self._check, deaf.late, self._say)
        try:
            if recovery.no_requeue:
                raise NotRequeued(recovery.no_requeue)
            await requeueing.prepare()
            self._say(f"requeueing job {job.id}, since its batch host, {host}, is lost")
            await requeueing.carry_out()
        except NotRequeued as obstacle:
            await self._end_job(verdict.not_requeued(str(obstacle)), announcer)
            return
        why = str(verdict.root_cause)
        announcer.record(Requeued(why, waited))
        announcer.note_requeue(why, verdict)  # only now, as SLURM may be counting down to KILL
        await announcer.finish()

    async def _end_job(self, verdict: Verdict, announcer: Announcer) -> None:
        self._say(verdict.notice())
        announcer.note_end(verdict)
        await announcer.finish()
        with contextlib.suppress(SlurmError):  # the next survivor tries too
            await in_thread(commands.cancel, self._job.id)  # or it would hold its nodes to the end

    async def _open_log(self) -> None:
        """srun, which has carried our output, is lost too."""
        if path := self._recovery.log_file:
            with contextlib.suppress(OSError):
                opening = in_thread(os.open, path, os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC)
                os.dup2(await within(LAST_MOMENT, opening), 2)

    async def _read_history(self) -> list[AnyEntry] | None:
        folder = Path(self._recovery.history_folder)
        try:
            return await within(LAST_MOMENT, in_thread(history_folder.read, folder))
        except OSError as error:  # which a timeout is too
            self._say(warning(f"the history in {folder} cannot be read: {error}"))
            return None

    async def _check(self) -> None:
        if await self._ask_slurm() is not Duty.REQUEUE:
            raise _NoLongerDue
