"""One node's agent: the loop that feeds its state machine and carries out what that asks."""

import asyncio
import contextlib
import signal
import socket
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from safelaunch_agent.daemon import preemption_step
from safelaunch_agent.daemon.allocation_watch import AllocationWatch
from safelaunch_agent.daemon.announcer import Announcer
from safelaunch_agent.daemon.attempt import Attempt
from safelaunch_agent.daemon.ctl_node import CtlOnNode, identify
from safelaunch_agent.daemon.head import Head
from safelaunch_agent.daemon.joining import Joined, Joining
from safelaunch_agent.daemon.rank_socket import RankSocket
from safelaunch_agent.daemon.rank_starter import RankStarter
from safelaunch_agent.daemon.recovery_node import RecoveryNode
from safelaunch_agent.daemon.stop_signals import StopSignals
from safelaunch_agent.model import instructions
from safelaunch_agent.model.events import NodeEvent, Signalled, Source, Swept, Tick
from safelaunch_agent.model.incidents import Cause, Incident, Verdict, stop_request
from safelaunch_agent.model.job_spec import FORWARDED_SIGNALS, JobSpec
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.messages import NodeInfo, Placement
from safelaunch_agent.model.notices import Say, warning
from safelaunch_agent.model.outcome import OwnRank
from safelaunch_agent.net import channel, health_check
from safelaunch_agent.net.encryption import HeadKeys
from safelaunch_agent.net.launcher_link import LauncherLink
from safelaunch_agent.output.console import Console
from safelaunch_agent.output.logs import Logs
from safelaunch_agent.output.report_file import ReportFile
from safelaunch_agent.process import descriptors, environment
from safelaunch_agent.process.file_timer import FileTimer
from safelaunch_agent.process.guard import Guard
from safelaunch_agent.process.guard_messages import StillHere
from safelaunch_agent.process.private_folder import candidates, private_folder
from safelaunch_agent.process.rank_process import RankProcess, new_ranks
from safelaunch_agent.process.sweep import sweep
from safelaunch_agent.protocol.node import Node
from safelaunch_agent.protocol.signals import stops_job
from safelaunch_agent.recovery.restarts import meets_again
from safelaunch_agent.system import clock, linux
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import end_on_any_error, first_of, in_thread, spawn

TERM_AFTER_REQUEUE = 5.0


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
        self._node_id = self._job_id = uuid.uuid4().hex  # a job has the id of its head
        self._stops = StopSignals()
        self._verdict: asyncio.Future[Verdict] = asyncio.Future()
        self._events: list[NodeEvent] = []  # they keep until there is a node to hear them
        self._flush_is_due = False
        self._node: Node | None = None
        self._head: Head | None = None
        self._attempt: Attempt | None = None
        self._sweeping: asyncio.Task[None] | None = None
        self._joined: Joined

        self._console = console = Console(spec.print_events)
        self._catch_signals()
        has_ranks = spec.rendezvous.head_has_ranks or not spec.rendezvous.is_head
        preload, folders = environment.preload(spec) if has_ranks else None, candidates()
        self._guard = Guard(folders, spec.keep_descendants, preload, console.say, self._post)
        try:
            self._folder = folder = at_exit.enter_context(private_folder(folders))
        except LaunchError:
            self._guard.close(clean=True)
            raise
        self._logs = Logs(spec.logs, spec.role, console, folder)
        self._report = ReportFile(spec.report, spec.command, self._logs, console.say)
        self._announcer = Announcer(spec, self._stops, console.say)
        self._allocation: AllocationWatch | None = None
        if spec.slurm_job:
            self._allocation = AllocationWatch(spec, self._announcer, self._stops, console.say)
        self._recovery: RecoveryNode | None = None
        if spec.recovery and has_ranks:
            self._recovery = RecoveryNode(spec, self._guard, console, self._post, self._stops.first)
        self._launcher = LauncherLink()
        self._rank_socket = RankSocket(folder, spec.timeouts.beat_interval, console, self._post)
        self._ctl = CtlOnNode(
            folder,
            self._node_id,
            identify(self._job_id, spec.command, spec.slurm_job),
            lambda: self._attempt.probes if self._attempt else None,
            self._post,
        )
        self._starter = RankStarter(
            spec, self._guard, self._logs, console, self._rank_socket.path, ranks_descriptor_limit
        )

    async def run(self) -> int | JobSpec:
        """The exit code; or how to start over, if the nodes are to meet again."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(lambda: self._guard.close(clean=self._verdict.done()))
            cleanup.callback(channel.close_all)
            cleanup.callback(self._rank_socket.close)
            cleanup.callback(self._ctl.close)
            if self._recovery:
                cleanup.callback(self._recovery.close)
            try:
                await self._offer_services(cleanup)
                verdict = await self._take_part(cleanup)
            except LaunchError as error:
                verdict = Verdict(Incident(Cause.BAD_INPUT, HOST, str(error), error.exit_code))
            if not self._verdict.done():
                self._verdict.set_result(verdict)
            if self._recovery:  # the head speaks for the job
                return await self._leave_to_head(self._recovery, verdict)
            if again := self._next_meeting(verdict):
                return again
            await first_of(self._write_files(verdict), self._stops.soon_after_late())
        self._launcher.send(verdict.exit_code)
        await (self._conclude_job(verdict) if self._head else self._write_last_lines(verdict))
        self._launcher.close()
        return verdict.exit_code

    def _ranks(self) -> Sequence[RankProcess]:
        return self._attempt.ranks if self._attempt else ()

    def _catch_signals(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an inherited "ignore" loses exit codes
        caught = linux.not_ignored([*self._spec.stop_signals, *FORWARDED_SIGNALS])
        for number in caught:
            asyncio.get_running_loop().add_signal_handler(number, self._post, Signalled(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD, *caught])

    async def _offer_services(self, cleanup: contextlib.ExitStack) -> None:
        spec, say = self._spec, self._console.say
        if spec.recovery and not self._recovery:  # the agent on this node offers them
            return
        if spec.launcher:
            link = self._launcher.listen(
                spec.launcher, lambda number: self._post(Signalled(number, Source.LAUNCHER))
            )
            spawn(link)  # to the very end, since a signal ends the last waits too
        if (job := spec.slurm_job) and job.stepless_node and signal.SIGTERM in spec.stop_signals:
            step = preemption_step.listening(
                job.plain_id, job.stepless_node, self._ranks, self._post, say
            )
            cleanup.enter_context(step)
        if spec.timer_file is not None:
            path = spec.timer_file or str(self._folder / "timer")
            cleanup.callback(FileTimer(path, self._guard.descendants, say).close)
            self._starter.variables["TORCHELASTIC_TIMER_FILE"] = path
        if spec.health_check_port is not None:
            try:
                cleanup.callback((await health_check.serve(spec.health_check_port)).close)
            except OSError as error:
                say(warning(f"TORCHELASTIC_HEALTH_CHECK_PORT is not served: {error}"))

    async def _take_part(self, cleanup: contextlib.ExitStack) -> Verdict:
        spec, say = self._spec, self._console.say
        joining = Joining(spec, self._node_id, say, self._post, self._ctl.hear_head, cleanup)
        store_port = self._recovery.store_port if self._recovery else 0
        if self._recovery:
            self._recovery.batch_host.watch()
        joined = await first_of(
            joining.join(self._become_head, store_port), asyncio.shield(self._stops.first)
        )
        if isinstance(joined, Signalled):
            return Verdict(stop_request(HOST, joined.number, joined.by_ctl))
        if self._recovery:
            self._recovery.batch_host.stop_watching()
        self._joined, self._job_id, self._head = joined, joined.head_id, joined.head
        self._ctl.connect(self._job_id, joined.to_head.send)
        if joined.head_address:
            self._guard.send(joined.head_address)
        self._node = Node(
            joined.info,
            joined.head_name,
            spec.timeouts,
            spec.stop_signals,
            clock.now(),
            bool(spec.recovery),
        )
        self._post(Tick())
        cleanup.callback(spawn(self._keep_time()).cancel)
        if self._head and self._allocation:
            timing = self._allocation.warn_in_time(self._post, self._head.is_stopping)
            cleanup.callback(spawn(timing).cancel)
        verdict = await asyncio.shield(self._verdict)
        if self._head:  # it leaves last
            await self._head.wait_until_finished()
        return verdict

    def _become_head(self, info: NodeInfo, listener: socket.socket | None, keys: HeadKeys) -> Head:
        parts = self._guard, self._console, self._report, self._allocation, self._announcer
        return Head(self._spec, info, listener, keys, *parts, self._stops, self._post)

    async def _leave_to_head(self, recovery: RecoveryNode, verdict: Verdict) -> int:
        await recovery.batch_host.wait_until_settled()
        await self._write_last_lines(None if self._node else verdict)
        return 0 if self._node else verdict.exit_code

    def _next_meeting(self, verdict: Verdict) -> JobSpec | None:
        spec, node = self._spec, self._node
        if not (node and node.has_lost_head and verdict.root_cause) or self._stops.first.done():
            return None
        if (restarts := meets_again(spec, node.restarts, verdict.root_cause)) is None:
            return None
        self._console.say(f"{HOST} looks for the other nodes again, after {verdict.root_cause}")
        end = time.monotonic() + node.time_until_leases_end(clock.now())
        rendezvous = replace(spec.rendezvous, lost_head=self._joined.endpoint, past_ranks_end=end)
        return replace(spec, rendezvous=rendezvous, past_restarts=restarts)

    async def _write_files(self, verdict: Verdict) -> None:
        spec, attempts = self._spec, self._node.history.attempts if self._node else []
        if self._head:
            attempts = self._head.attempts
        else:
            await self._report.write(self._job_id, verdict, attempts, whole_job=False)
        if verdict.root_cause and spec.error_file:
            self._logs.write_error_file(spec.error_file, verdict.root_cause, time.time())
        if spec.outcome_file:
            own = [OwnRank(each.rank, each.local_rank, each.pid) for each in self._ranks()]
            self._report.write_outcome(spec.outcome_file, verdict, attempts, own)

    async def _conclude_job(self, verdict: Verdict) -> None:
        if not verdict.wants_requeue:
            self._announcer.note_end(verdict)
        await self._write_last_lines(verdict)
        await self._announcer.finish()
        await first_of(in_thread(self._console.wait_until_written), self._stops.soon_after_first())
        if verdict.wants_requeue:  # or the batch script's next line would start
            await asyncio.wait([self._stops.first], timeout=TERM_AFTER_REQUEUE)

    async def _write_last_lines(self, verdict: Verdict | None) -> None:
        """The verdict is the last line. Only a signal cuts the wait for a slow reader short."""
        heard_from_head = bool(self._node and not (self._head or self._node.has_lost_head))
        head_says_it_here = self._spec.shares_console and heard_from_head

        def write_all_that_is_left() -> None:
            self._logs.wait_until_written(leaves_writers=self._spec.keep_descendants)
            self._console.event("exit", exit_code=verdict.exit_code if verdict else 0)
            if summary := self._announcer.in_brief():
                self._console.say(summary)
            if verdict and verdict.is_worth_saying(head_says_it_here):
                self._console.say(verdict.notice())
            self._console.wait_until_written()

        await first_of(in_thread(write_all_that_is_left), self._stops.soon_after_first())

    # Events in, instructions out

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
            self._stops.hear(event, self._head.has_verdict if self._head else self._verdict.done())
        self._events.append(event)
        if not self._flush_is_due:
            self._flush_is_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        if self._node is None or self._verdict.done():
            return
        events, self._events = self._events, []
        for instruction in self._node.handle(events, clock.now()):
            match instruction:
                case instructions.SendStatus(status):
                    if self._allocation:
                        self._allocation.note_signals(status.signals)
                    self._joined.to_head.send(status)
                case Say():
                    self._console.say(instruction)
                case instructions.StartRanks(placement):
                    self._start_attempt(placement)
                case instructions.Sweep():
                    if self._sweeping:
                        self._sweeping.cancel()
                    self._sweeping = spawn(self._sweep(instruction))
                case instructions.RenewLease(reading, confirmed, length):
                    self._guard.renew_lease(StillHere(reading, confirmed, length))
                case instructions.Exit(verdict):
                    self._verdict.set_result(verdict)
                case _ if isinstance(instruction, instructions.RankInstruction):
                    assert self._attempt
                    self._attempt.perform(instruction)
                case _:
                    assert self._recovery
                    self._recovery.perform(instruction)
        if self._recovery and self._node.has_lost_head:
            self._recovery.batch_host.watch(self._node.silence(clock.now()))

    def _start_attempt(self, placement: Placement) -> None:
        if self._recovery:
            self._recovery.cancel_check()
        ranks = new_ranks(self._spec.ranks, placement.first_rank, self._folder / "stacks")
        self._rank_socket.begin_attempt(placement.attempt, ranks)
        self._attempt = Attempt(
            self._spec, ranks, self._guard, self._rank_socket, self._logs, self._console, self._post
        )
        start = partial(self._starter.start, placement, self._job_id, self._joined.endpoint)
        spawn(
            self._attempt.run(
                start, placement.checking, self._spec.timeouts, self._spec.monitor_interval
            )
        )

    async def _sweep(self, how: instructions.Sweep) -> None:
        assert self._attempt
        timeout = self._spec.timeouts.exit
        await sweep(self._guard, how, timeout, self._logs.are_held_up, self._console.say)
        gpus = await self._attempt.gpus.conclude()
        left = () if how.spare_workers else await self._attempt.find_left_in_shm()
        self._console.event("node clear")
        self._sweeping = None
        self._post(Swept(gpus, left))
