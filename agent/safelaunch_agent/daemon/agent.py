"""An agent's process, from its start to its last line. It runs a node, the head, or both."""

import asyncio
import contextlib
import signal
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from safelaunch_agent.daemon import preemption_step
from safelaunch_agent.daemon.batch_host_watch import BatchHostWatch
from safelaunch_agent.daemon.ctl_node import CtlOnNode, identify
from safelaunch_agent.daemon.head import Head
from safelaunch_agent.daemon.joining import Joined, Joining
from safelaunch_agent.daemon.node import NodeLoop
from safelaunch_agent.daemon.stop_signals import StopSignals
from safelaunch_agent.model.events import NodeEvent, Signalled, Source, Tick
from safelaunch_agent.model.incidents import Cause, Incident, Verdict, stop_request
from safelaunch_agent.model.job_spec import FORWARDED_SIGNALS, JobSpec
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import Say, warning
from safelaunch_agent.model.outcome import OwnRank
from safelaunch_agent.model.signals import stops_job
from safelaunch_agent.model.timeouts import TIME_TO_ANSWER
from safelaunch_agent.net import channel, health_check
from safelaunch_agent.net.launcher_link import LauncherLink
from safelaunch_agent.output.console import Console
from safelaunch_agent.output.logs import Logs
from safelaunch_agent.output.report_file import ReportFile
from safelaunch_agent.process import descriptors, environment
from safelaunch_agent.process.file_timer import FileTimer
from safelaunch_agent.process.guard import Guard
from safelaunch_agent.process.private_folder import candidates, private_folder
from safelaunch_agent.recovery.next_step import meets_again
from safelaunch_agent.system import clock, linux
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import end_on_any_error, first_of, in_thread, spawn


def run_agent(spec: JobSpec) -> int:
    inherited_limit = linux.descriptor_limit()
    descriptors.raise_limit(spec)
    while True:
        with contextlib.ExitStack() as at_exit:
            outcome = asyncio.run(end_on_any_error(partial(_run, spec, inherited_limit, at_exit)))
        if not isinstance(outcome, JobSpec):
            return outcome
        spec = outcome


async def _run(
    spec: JobSpec, descriptor_limit: int, at_exit: contextlib.ExitStack
) -> int | JobSpec:
    return await Agent(spec, descriptor_limit, at_exit).run()


class Agent:
    def __init__(
        self, spec: JobSpec, ranks_descriptor_limit: int, at_exit: contextlib.ExitStack
    ) -> None:
        clock.now()  # the report's times count from here
        self._spec = spec
        self._id = self._job_id = uuid.uuid4().hex  # later, the job has the id of its head
        self._stops = StopSignals()
        self._is_over = False
        self._head: Head | None = None
        self._node: NodeLoop | None = None
        self._joined: Joined | None = None
        self._early_signals: list[Signalled] = []  # for a head that is yet to be made

        self._console = console = Console(spec.print_events)
        self._catch_signals()
        has_node = not spec.rendezvous.head_runs_alone or not spec.rendezvous.is_head
        # A head that runs alone has a guard too, which removes its folder should it be killed.
        preload, folders = environment.preload(spec) if has_node else None, candidates()
        self._guard = Guard(folders, spec.keep_descendants, preload, console.say, self._post)
        try:
            self._folder = folder = at_exit.enter_context(private_folder(folders))
        except LaunchError:
            self._guard.close(clean=True)
            raise
        self._logs = logs = Logs(spec.logs, spec.role, console, folder)
        self._report = ReportFile(spec.report, spec.command, logs, console.say)
        self._launcher = LauncherLink()
        self._batch_host: BatchHostWatch | None = None
        if has_node:
            self._node = NodeLoop(spec, self._guard, console, logs, folder, ranks_descriptor_limit)
        if has_node and spec.recovery:
            self._batch_host = BatchHostWatch(spec, console.say, self._stops.first)
        self._ctl = CtlOnNode(
            folder,
            self._id,
            identify(self._job_id, spec.command, spec.slurm_job),
            lambda: self._node.answers if self._node else None,
            self._post,
        )

    async def run(self) -> int | JobSpec:
        """The exit code; or how to start over, if the nodes are to meet again."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(lambda: self._guard.close(clean=self._node_is_over))
            cleanup.callback(channel.close_all)
            cleanup.callback(self._ctl.close)
            try:
                if self._node:
                    cleanup.callback(self._node.close)
                    await self._offer_services(self._node, cleanup)
                verdict = await self._take_part(cleanup)
            except LaunchError as error:
                verdict = Verdict(Incident(Cause.BAD_INPUT, HOST, str(error), error.exit_code))
            self._is_over = True
            if self._batch_host:  # the head there speaks for the job
                await self._batch_host.wait_until_settled()
                await self._write_last_lines(None if self._joined else verdict)
                return 0 if self._joined else verdict.exit_code
            if again := self._next_meeting(verdict):
                return again
            await first_of(self._write_files(verdict), self._stops.soon_after_late())
        self._launcher.send(verdict.exit_code)
        if self._head:
            await self._conclude_job(self._head, verdict)
        else:
            await self._write_last_lines(verdict)
        self._launcher.close()
        return verdict.exit_code

    # Before the job

    def _catch_signals(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an inherited "ignore" loses exit codes
        caught = linux.not_ignored([*self._spec.stop_signals, *FORWARDED_SIGNALS])
        for number in caught:
            asyncio.get_running_loop().add_signal_handler(number, self._post, Signalled(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD, *caught])

    async def _offer_services(self, node: NodeLoop, cleanup: contextlib.ExitStack) -> None:
        spec, say = self._spec, self._console.say
        if spec.launcher:
            link = self._launcher.listen(
                spec.launcher, lambda number: self._post(Signalled(number, Source.LAUNCHER))
            )
            spawn(link)  # to the very end, since a signal ends the last waits too
        if (job := spec.slurm_job) and job.stepless_node and signal.SIGTERM in spec.stop_signals:
            step = preemption_step.listening(
                job.plain_id, job.stepless_node, lambda: node.ranks, self._post, say
            )
            cleanup.enter_context(step)
        if spec.timer_file is not None:
            path = spec.timer_file or str(self._folder / "timer")
            cleanup.callback(FileTimer(path, self._guard.descendants, say).close)
            node.starter.variables["TORCHELASTIC_TIMER_FILE"] = path
        if spec.health_check_port is not None:
            try:
                cleanup.callback((await health_check.serve(spec.health_check_port)).close)
            except OSError as error:
                say(warning(f"TORCHELASTIC_HEALTH_CHECK_PORT is not served: {error}"))

    # During it

    async def _take_part(self, cleanup: contextlib.ExitStack) -> Verdict:
        spec, node, say = self._spec, self._node, self._console.say
        make_head = partial(Head, spec, self._console, self._report, self._stops)
        joining = Joining(spec, self._id, say, self._post, self._ctl.hear_head, cleanup)
        if self._batch_host:
            self._batch_host.watch()

        async def meet() -> tuple[Head | None, Joined | None]:
            if node:
                await node.facts.gather()
            return await joining.meet(make_head)

        met = await first_of(meet(), asyncio.shield(self._stops.first))
        if isinstance(met, Signalled):
            return Verdict(stop_request(HOST, met.number, met.by_ctl))
        if self._batch_host:
            self._batch_host.stop_watching()
        head, joined = met
        self._head, self._joined = head, joined
        if node and joined:
            self._job_id = joined.head_id
            self._ctl.connect(joined.head_id, joined.to_head.send)
            node.begin(joined, self._on_heads_loss)
        elif head:
            self._job_id = head.id
            self._ctl.connect(head.id, head.connect_ctl(self._id, self._ctl.hear_head))
            for event in self._early_signals:
                head.post(event)
        cleanup.callback(spawn(self._keep_time()).cancel)
        if head:  # it leaves last
            return await head.run()
        assert node
        return await asyncio.shield(node.verdict)

    async def _keep_time(self) -> None:
        while True:
            self._post(Tick())
            if self._head:
                self._head.tick()
            # Just after the ranks' beats, which all come on the same stroke of the clock.
            interval = self._spec.timeouts.beat_interval / 2
            await asyncio.sleep(interval - (time.monotonic() - interval / 50) % interval)

    def _post(self, event: NodeEvent) -> None:
        if isinstance(event, Signalled) and stops_job(event, self._spec.stop_signals):
            self._stops.hear(event, self._head.has_verdict if self._head else self._node_is_over)
        if self._node:
            self._node.post(event)
        elif isinstance(event, Signalled):
            (self._head.post if self._head else self._early_signals.append)(event)

    def _on_heads_loss(self, silence: float) -> None:
        if self._batch_host:
            self._batch_host.watch(silence)

    @property
    def _node_is_over(self) -> bool:
        return self._is_over or (self._node is not None and self._node.verdict.done())

    # After it

    def _next_meeting(self, verdict: Verdict) -> JobSpec | None:
        spec, node, joined = self._spec, self._node and self._node.machine, self._joined
        cause = None if self._stops.first.done() else verdict.root_cause
        if not (node and joined and node.has_lost_head and cause):
            return None
        if (restarts := meets_again(spec, node.restarts, cause)) is None:
            return None
        self._console.say(f"{HOST} looks for the other nodes again, after {cause}")
        end = time.monotonic() + node.head.time_until_leases_end(clock.now())
        rendezvous = replace(spec.rendezvous, lost_head=joined.endpoint, past_ranks_end=end)
        return replace(spec, rendezvous=rendezvous, past_restarts=restarts)

    async def _write_files(self, verdict: Verdict) -> None:
        spec, node = self._spec, self._node
        if self._head:
            attempts = self._head.attempts
        else:
            attempts = node.machine.history.attempts if node and node.machine else []
            await self._report.write(self._job_id, verdict, attempts, whole_job=False)
        if verdict.root_cause and spec.error_file:
            error = spec.error_file, verdict.root_cause, time.time()
            await in_thread(self._logs.write_error_file, *error)
        if spec.outcome_file:
            own = [OwnRank(e.rank, e.local_rank, e.pid) for e in (node.ranks if node else ())]
            await in_thread(self._report.write_outcome, spec.outcome_file, verdict, attempts, own)

    async def _conclude_job(self, head: Head, verdict: Verdict) -> None:
        await head.announce_end(verdict)
        await self._write_last_lines(verdict, [*head.slow.reminders, head.announcer.in_brief()])
        await head.announcer.finish()
        await first_of(in_thread(self._console.wait_until_written), self._stops.soon_after_first())
        if verdict.wants_requeue:  # or the batch script's next line would start
            await asyncio.wait([self._stops.first], timeout=TIME_TO_ANSWER)

    async def _write_last_lines(
        self, verdict: Verdict | None, summary: Sequence[Say | str] = ()
    ) -> None:
        """The verdict is the last line. Only a signal cuts the wait for a slow reader short."""
        node = self._node and self._node.machine
        heard_from_head = bool(node and not (self._head or node.has_lost_head))
        head_says_it_here = self._spec.shares_console and heard_from_head

        def write_all_that_is_left() -> None:
            self._logs.wait_until_written(leaves_writers=self._spec.keep_descendants)
            self._console.event("exit", exit_code=verdict.exit_code if verdict else 0)
            for notice in filter(None, summary):
                self._console.say(notice)
            if verdict and verdict.is_worth_saying(head_says_it_here):
                self._console.say(verdict.notice())
            self._console.wait_until_written()

        await first_of(in_thread(write_all_that_is_left), self._stops.soon_after_first())
