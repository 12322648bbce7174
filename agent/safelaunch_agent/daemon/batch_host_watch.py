"""Under `--recover`, an agent without a head sees to it that the job is requeued, if need be."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from safelaunch_agent.daemon.announcer import Announcer
from safelaunch_agent.daemon.requeueing import requeue
from safelaunch_agent.model.events import Signalled
from safelaunch_agent.model.incidents import Cause, Incident, Verdict
from safelaunch_agent.model.job_history import NodesJudged, Requeued
from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.net import named_port
from safelaunch_agent.output import history_folder
from safelaunch_agent.recovery.batch_host import Duty, SlurmsView, duty_of_survivor
from safelaunch_agent.slurm import commands
from safelaunch_agent.system import clock
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.reminding import reminding
from safelaunch_agent.system.tasks import first_of, in_thread, spawn

POLL = 2.0  # the first survivor's; each further one asks SLURM that much less often
LAST_LOOKS = 3
LOOKS_AFTER_STOP = 3  # for each of those: a busy controller may fail one, or lag behind its signal


class BatchHostWatch:
    def __init__(
        self, spec: JobSpec, say: Callable[[str], None], stop: asyncio.Future[Signalled]
    ) -> None:
        assert spec.recovery and spec.slurm_job
        self._spec = spec
        self._recovery = spec.recovery
        self._job = spec.slurm_job
        self._say = say
        self._stop = stop
        self._watching: asyncio.Task[None] | None = None

    def watch(self, silent_for: float | None = None) -> None:
        """Without `silent_for`, the head is yet to be found."""
        recovery = self._recovery
        is_elsewhere = recovery.batch_host not in ("", recovery.own_node)
        if not self._watching and is_elsewhere and commands.can_run("squeue"):
            self._watching = spawn(self._watch(silent_for))

    def stop_watching(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._watching = None

    async def wait_until_settled(self) -> None:
        """Until the job is in other hands, or has been requeued."""
        if self._watching:
            await self._watching

    async def _watch(self, silent_for: float | None) -> None:
        recovery, rendezvous = self._recovery, self._spec.rendezvous
        lost_at = clock.now() - (silent_for or 0.0)
        turn = [each for each in recovery.nodes if each != recovery.batch_host].index(
            recovery.own_node
        )
        if silent_for is None:
            await self._pause(self._spec.timeouts.heartbeat)
        await self._pause(turn * POLL)  # in turn, or each would requeue the job
        if self._stop.done():  # SLURM is ending it, and would have to kill those that still wait
            if turn >= LAST_LOOKS:
                return
            await asyncio.sleep(turn * POLL)
        awaited = f"{HOST} waits to learn from SLURM whether {recovery.batch_host} is lost"
        with reminding(self._say, awaited):
            # If the head answers, the cut was in our own line.
            looks_left = LOOKS_AFTER_STOP
            while await named_port.try_connecting(rendezvous.host, rendezvous.ports[0]):
                is_stopped, duty = self._stop.done(), await self._ask_slurm()
                if duty is Duty.REQUEUE:
                    await self._requeue(clock.now() - lost_at)
                looks_left -= is_stopped
                if duty is not Duty.WAIT or not looks_left:
                    return
                await (asyncio.sleep(POLL / 2) if is_stopped else self._pause((1 + turn) * POLL))

    async def _pause(self, seconds: float) -> None:
        await first_of(asyncio.shield(self._stop), asyncio.sleep(seconds))

    async def _ask_slurm(self) -> Duty:
        job, host = self._job, self._recovery.batch_host
        try:
            states = await in_thread(commands.node_states, [host])
            facts = await in_thread(commands.job_facts, job.id)
        except commands.SlurmError:
            return Duty.WAIT
        return duty_of_survivor(
            SlurmsView(
                facts.state,
                was_requeued=facts.requeues != job.requeues,
                has_batch_host=host in facts.nodes,
                script_status=facts.wait_status,
                batch_host_state=states[host][0] if host in states else "",
            )
        )

    async def _requeue(self, waited: float) -> None:
        recovery, job = self._recovery, self._job
        if recovery.log_file:  # srun, which has carried our output, is lost too
            with contextlib.suppress(OSError):
                os.dup2(os.open(recovery.log_file, os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC), 2)
        host, announcer = recovery.batch_host, Announcer(self._spec, self._say)
        announcer.history = await in_thread(history_folder.read, Path(recovery.history_folder))
        bad = announcer.bad_nodes | {host: "the batch host was lost"}
        bad.pop(recovery.own_node, None)  # a head that is cut off takes the others for lost
        announcer.record(NodesJudged(bad))
        verdict = Verdict(Incident(Cause.NODE_LOST, host, bad[host]))
        if recovery.no_requeue:
            self._say(f"{verdict.describe()}\n  stopping, since {recovery.no_requeue}")
            announcer.note_end(verdict)
            await announcer.finish()
            with contextlib.suppress(commands.SlurmError):  # the next survivor tries too
                await in_thread(commands.cancel, job.id)  # or it would hold its nodes to the end
            return
        why = str(verdict.root_cause)
        self._say(f"requeueing job {job.id}, since its batch host, {host}, is lost")
        if await requeue(job.id, Requeued(why, waited), self._is_due, announcer, self._say):
            announcer.note_requeue(why, verdict)  # only now, as SLURM may be counting down to KILL
        await announcer.finish()

    async def _is_due(self) -> bool:
        return await self._ask_slurm() is Duty.REQUEUE
