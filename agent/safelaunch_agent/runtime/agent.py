"""One node's agent: the loop that feeds its state machine and carries out what that asks."""

import asyncio
import contextlib
import signal
import socket
import time
from typing import Any

import zmq
from msgspec.structs import replace

from safelaunch_agent.diagnosis.root_cause import root_cause
from safelaunch_agent.protocol import instructions
from safelaunch_agent.protocol.events import NodeEvent, Notified, Signalled, Source, Swept, Tick
from safelaunch_agent.protocol.incidents import Cause, Incident, Verdict, stop_request
from safelaunch_agent.protocol.messages import Placement
from safelaunch_agent.protocol.node import Node
from safelaunch_agent.protocol.rank_messages import RankMessage
from safelaunch_agent.runtime import descriptors, health_check, linux, report_file
from safelaunch_agent.runtime.attempt import Attempt, Surroundings
from safelaunch_agent.runtime.channel import Channel
from safelaunch_agent.runtime.console import Console
from safelaunch_agent.runtime.control_desk import ControlDesk
from safelaunch_agent.runtime.file_timer import FileTimer
from safelaunch_agent.runtime.guard import Guard
from safelaunch_agent.runtime.joining import Membership, join
from safelaunch_agent.runtime.launcher_link import LauncherLink
from safelaunch_agent.runtime.logs import Logs
from safelaunch_agent.runtime.private_folder import private_folder
from safelaunch_agent.runtime.site import Site
from safelaunch_agent.runtime.spec import FORWARDED_SIGNALS, JobSpec, LaunchError
from safelaunch_agent.runtime.sweep import sweep
from safelaunch_agent.runtime.tasks import first_of, in_thread, spawn

FLUSH_AFTER_SIGNAL = 2.0
TERM_AFTER_REQUEUE = 5.0


def run_agent(spec: JobSpec) -> int:
    inherited_limit = descriptors.soft_limit()
    descriptors.raise_limit(spec)
    with private_folder() as folder:
        site = Site(spec, Console(socket.gethostname(), spec.print_events), folder, inherited_limit)
        return asyncio.run(_supervise(site))


async def _supervise(site: Site) -> int:
    """A bug in any task or callback ends the agent; its guard then ends the rest."""
    loop = asyncio.get_running_loop()
    crash: asyncio.Future[int] = loop.create_future()

    def on_exception(_: object, context: dict[str, Any]) -> None:
        if "exception" in context and not crash.done():
            crash.set_exception(context["exception"])

    loop.set_exception_handler(on_exception)
    return await first_of(Agent(site).run(), crash)


class Agent:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._logs = Logs(site)
        self._ranks_channel: Channel[RankMessage] = Channel(
            site.context, zmq.ROUTER, RankMessage, self._hear_rank
        )
        self._rank_variables: dict[str, str] = {}
        self._first_signal: asyncio.Future[Signalled] = asyncio.Future()
        self._verdict: asyncio.Future[Verdict] = asyncio.Future()
        self._events: list[NodeEvent] = []  # they keep until there is a node to hear them
        self._flush_is_due = False
        self._node: Node | None = None
        self._attempt: Attempt | None = None
        self._sweeping: asyncio.Task[None] | None = None
        self._is_head = False
        self._launcher = LauncherLink()
        self._desk = ControlDesk(
            site,
            lambda: self._attempt,
            lambda: self._post(Signalled(signal.SIGTERM, Source.CONTROL)),
        )
        self._guard: Guard
        self._membership: Membership

    async def run(self) -> int:
        site = self._site
        self._catch_signals()
        with contextlib.ExitStack() as cleanup:
            self._guard = Guard(site, self._post)
            cleanup.callback(lambda: self._guard.close(clean=self._verdict.done()))
            cleanup.callback(site.context.destroy)
            cleanup.callback(self._ranks_channel.close)
            cleanup.callback(self._desk.close)
            try:
                await self._offer_services(cleanup)
                verdict = await self._take_part(cleanup)
            except LaunchError as error:
                verdict = Verdict(Incident(Cause.BAD_INPUT, site.host, str(error), error.exit_code))
            if not self._verdict.done():
                self._verdict.set_result(verdict)
            attempts = self._node.history.attempts if self._node else []
            if not self._is_head:
                report_file.write(site, verdict, attempts, whole_job=False)
            if verdict.root_cause and site.spec.error_file:
                self._logs.write_error_file(site.spec.error_file, verdict.root_cause, time.time())
        if self._is_head and verdict.after_warning:
            await self._requeue()
        self._launcher.close(verdict.exit_code)
        await self._announce(verdict)
        return verdict.exit_code

    def _catch_signals(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an inherited "ignore" loses exit codes
        caught = linux.not_ignored([*self._site.spec.stop_signals, *FORWARDED_SIGNALS])
        for number in caught:
            asyncio.get_running_loop().add_signal_handler(number, self._post, Signalled(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD, *caught])

    async def _offer_services(self, cleanup: contextlib.ExitStack) -> None:
        site, spec = self._site, self._site.spec
        self._ranks_channel.socket.bind(f"ipc://{site.rank_socket}")
        if spec.launcher:
            link = self._launcher.listen(
                spec.launcher, lambda number: self._post(Signalled(number, Source.LAUNCHER))
            )
            cleanup.callback(spawn(link).cancel)
        if spec.timer_file is not None:
            path = spec.timer_file or str(site.folder / "timer")
            cleanup.callback(FileTimer(path, self._guard.descendants, site.console.say).close)
            self._rank_variables["TORCHELASTIC_TIMER_FILE"] = path
        if spec.health_check_port is not None:
            try:
                cleanup.callback((await health_check.serve(spec.health_check_port)).close)
            except OSError as error:
                site.console.say(f"warning: TORCHELASTIC_HEALTH_CHECK_PORT is not served: {error}")

    async def _take_part(self, cleanup: contextlib.ExitStack) -> Verdict:
        site = self._site
        joining = join(site, self._guard, self._post, self._desk, cleanup)
        joined = await first_of(joining, asyncio.shield(self._first_signal))
        if isinstance(joined, Signalled):
            return Verdict(stop_request(site.host, joined.number, joined.source is Source.CONTROL))
        self._membership, site.job, self._is_head = joined, joined.head_id, bool(joined.head)
        self._desk.to_head = joined.uplink.send
        if joined.last_words:
            self._guard.send(joined.last_words)
        self._node = Node(
            joined.info, joined.head_name, site.spec.timeouts, root_cause, site.clock()
        )
        self._post(Tick())
        cleanup.callback(spawn(self._keep_time()).cancel)
        if joined.head and site.time_limit:
            warning = Notified(signal.SIGUSR1, Source.TIME_LIMIT)
            cleanup.callback(spawn(site.time_limit.watch(lambda: self._post(warning))).cancel)
        verdict = await asyncio.shield(self._verdict)
        if joined.head:  # it leaves last
            await joined.head.wait_until_finished()
        return verdict

    async def _requeue(self) -> None:
        if (
            self._site.time_limit
            and not self._first_signal.done()
            and await self._site.time_limit.requeue()
        ):
            # Or the batch script's next line would start, as if the training were complete.
            await first_of(asyncio.shield(self._first_signal), asyncio.sleep(TERM_AFTER_REQUEUE))

    async def _announce(self, verdict: Verdict) -> None:
        """The verdict is the last line. Only a signal cuts the wait for a slow reader short."""
        console, cause = self._site.console, verdict.root_cause
        head_speaks_for_us = self._site.spec.shares_console and not self._is_head

        def write_all_that_is_left() -> None:
            self._logs.wait_until_written()
            console.event("exit", exit_code=verdict.exit_code)
            if cause and not (cause.cause is Cause.SIGNAL and head_speaks_for_us):
                console.say(verdict.describe())
            console.wait_until_written()

        async def lose_patience() -> None:
            await self._first_signal
            await asyncio.sleep(FLUSH_AFTER_SIGNAL)

        await first_of(in_thread(write_all_that_is_left), lose_patience())

    async def _keep_time(self) -> None:
        while True:
            self._post(Tick())
            if self._membership.head:
                self._membership.head.tick()
            # Just after the ranks' beats, which all come on the same stroke of the clock.
            interval = self._site.spec.timeouts.beat_interval / 2
            await asyncio.sleep(interval - (time.monotonic() - interval / 50) % interval)

    def _hear_rank(self, route: zmq.Frame, message: RankMessage) -> None:
        if self._attempt and message.attempt == self._attempt.placement.attempt:
            self._attempt.receive(route.bytes, message)

    def _post(self, event: NodeEvent) -> None:
        if isinstance(event, Signalled):
            if (
                event.number not in self._site.spec.stop_signals
                and event.source is not Source.CONTROL
            ):
                if event.number not in FORWARDED_SIGNALS:
                    return
                event = Notified(event.number, event.source)
            elif not self._first_signal.done():
                self._first_signal.set_result(event)
        self._events.append(event)
        if not self._flush_is_due:
            self._flush_is_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        if self._node is None or self._verdict.done():
            return
        events, self._events = self._events, []
        for instruction in self._node.handle(events, self._site.clock()):
            match instruction:
                case instructions.SendStatus(status):
                    self._membership.uplink.send(status)
                case instructions.Say(text):
                    self._site.console.say(text)
                case instructions.StartRanks(placement):
                    self._start_ranks(placement)
                case instructions.Sweep():
                    if self._sweeping:
                        self._sweeping.cancel()
                    self._sweeping = spawn(self._sweep(instruction))
                case instructions.Exit(verdict):
                    self._verdict.set_result(verdict)
                case _:
                    assert self._attempt
                    if self._site.time_limit and isinstance(instruction, instructions.NotifyRank):
                        self._site.time_limit.note_signal()
                    self._attempt.perform(instruction)

    def _start_ranks(self, placement: Placement) -> None:
        rendezvous, membership = self._site.spec.rendezvous, self._membership
        if rendezvous.static:  # each node keeps the name by which it was told to reach the head
            port = rendezvous.ports[0] or placement.master_port
            placement = replace(placement, master_addr=rendezvous.host, master_port=port)
        around = Surroundings(
            self._site,
            self._guard,
            self._logs,
            self._ranks_channel,
            self._post,
            membership.head_id,
            membership.endpoint,
            self._rank_variables,
        )
        self._attempt = Attempt(around, placement)

    async def _sweep(self, how: instructions.Sweep) -> None:
        assert self._attempt
        await sweep(self._site, self._guard, how)
        gpus = await self._attempt.gpus.conclude()
        self._site.console.event("node clear")
        self._sweeping = None
        self._post(Swept(gpus))
