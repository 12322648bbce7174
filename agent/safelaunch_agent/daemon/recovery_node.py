"""An agent's errands under `--recover`: the store, a spare's checks, and a lost batch host."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from safelaunch_agent.daemon.announcer import Announcer
from safelaunch_agent.daemon.gpu_checks import GpuChecks
from safelaunch_agent.model import instructions
from safelaunch_agent.model.events import Fault, NodeEvent, Signalled
from safelaunch_agent.model.incidents import Cause, Incident, Verdict
from safelaunch_agent.model.job_history import NodesJudged
from safelaunch_agent.model.job_spec import JobSpec, Recovery
from safelaunch_agent.net import ip, named_port
from safelaunch_agent.output import history_folder
from safelaunch_agent.output.console import Console
from safelaunch_agent.process.guard import Guard
from safelaunch_agent.process.guard_messages import StillHere
from safelaunch_agent.process.store import Store
from safelaunch_agent.recovery.batch_host import Duty, SlurmsView, duty_of_survivor
from safelaunch_agent.slurm import commands
from safelaunch_agent.system import clock
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.reminding import reminding
from safelaunch_agent.system.tasks import first_of, in_thread, spawn

POLL = 2.0  # the first survivor's; each further one asks SLURM that much less often


class RecoveryNode:
    def __init__(
        self,
        spec: JobSpec,
        recovery: Recovery,
        guard: Guard,
        console: Console,
        post: Callable[[NodeEvent], None],
    ) -> None:
        self._spec = spec
        self._recovery = recovery
        self._guard = guard
        self._say = console.say
        self._post = post
        self._listener = ip.listen(0)
        self.store_port = ip.port_of(self._listener)
        self._store = Store(guard, self._listener, spec.timeouts, True, console, post)
        self._checking: asyncio.Task[None] | None = None
        self._reassuring = spawn(self._reassure_guard())

    def perform(self, instruction: instructions.StoreInstruction | instructions.CheckSpare) -> None:
        if isinstance(instruction, instructions.OpenStore):
            self._store.open()
        elif not isinstance(instruction, instructions.CheckSpare):
            self._store.close()
        elif self._checking is None or self._checking.done():
            self._checking = spawn(self._check())

    def cancel_check(self) -> None:
        """The spare has been given ranks, and would take those for strangers on its GPUs."""
        if self._checking:
            self._checking.cancel()

    def close(self) -> None:
        self.cancel_check()
        self._reassuring.cancel()
        self._store.dismiss_standby()
        self._listener.close()

    async def _reassure_guard(self) -> None:
        await self._guard.loaded.wait()
        timeouts = self._spec.timeouts
        while True:
            self._guard.send(StillHere(timeouts.heartbeat + timeouts.beat_interval))
            await asyncio.sleep(timeouts.beat_interval)

    async def _check(self) -> None:
        gpus = GpuChecks(lambda: {rank: [] for rank in range(self._spec.ranks)}, self._say)
        try:
            problems = await gpus.find_unfit()
        finally:
            await gpus.conclude()
        script = self._spec.command.script
        if script and not await in_thread(os.path.exists, script):
            problems.append(f"{script} does not exist there")
        if problems:
            self._post(Fault(Incident(Cause.NODE_BROKEN, HOST, problems[0])))

    async def outlive_head(
        self, endpoint: tuple[str, int], silent_for: float, stop: asyncio.Future[Signalled]
    ) -> None:
        """Returns once the job is in other hands, or has been requeued."""
        recovery, began = self._recovery, clock.now() - silent_for
        if not recovery.batch_host or recovery.own_node == recovery.batch_host:
            return
        others = [each for each in recovery.nodes if each != recovery.batch_host]
        turn = others.index(recovery.own_node) if recovery.own_node in others else len(others)
        await asyncio.sleep(turn * POLL)
        with reminding(self._say, f"{HOST} waits for SLURM to give {recovery.batch_host} up"):
            while await named_port.try_connecting(*endpoint):  # else the cut was in our own line
                is_last_look, duty = stop.done(), await self._ask_slurm()
                if duty is Duty.REQUEUE:
                    await self._requeue(clock.now() - began)
                if duty is not Duty.WAIT or is_last_look:
                    return
                await first_of(asyncio.shield(stop), asyncio.sleep((1 + turn) * POLL))

    async def _ask_slurm(self) -> Duty:
        job, host = self._spec.slurm_job, self._recovery.batch_host
        assert job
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
                has_shrunk=facts.size < len(self._recovery.nodes),
                script_status=facts.wait_status,
                batch_host_state=states[host][0] if host in states else "",
            )
        )

    async def _requeue(self, waited: float) -> None:
        recovery, job = self._recovery, self._spec.slurm_job
        assert job
        if recovery.log_file:  # srun, which has carried our output, is lost too
            with contextlib.suppress(OSError):
                os.dup2(os.open(recovery.log_file, os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC), 2)
        host, announcer = recovery.batch_host, Announcer(self._spec, self._say)
        announcer.history = await in_thread(history_folder.read, Path(recovery.history_folder))
        bad = announcer.bad_nodes | {host: "the batch host was lost"}
        bad.pop(recovery.own_node, None)  # a head that is cut off takes the others for lost
        announcer.record(NodesJudged(bad))
        verdict = Verdict(Incident(Cause.NODE_LOST, host, bad[host]))
        try:
            if recovery.no_requeue:
                self._say(f"{verdict.describe()}\n  stopping, since {recovery.no_requeue}")
                announcer.note_end(verdict)
                await announcer.finish()
                await in_thread(commands.cancel, job.id)  # or it would hold its nodes to the end
                return
            self._say(f"requeueing job {job.id}, since its batch host, {host}, is lost")
            announcer.note_requeue(str(verdict.root_cause), verdict, waited)
            await announcer.finish_writing()  # not its command: SLURM may be counting down
            if trouble := await in_thread(commands.requeue, job.id, bad):
                self._say(f"warning: SLURM did not exclude {host}: {trouble}")
        except commands.SlurmError as error:
            self._say(f"warning: SLURM did not requeue the job: {error}")
        await announcer.finish()
