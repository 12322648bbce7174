"""One attempt on one node: carries out the instructions for its ranks, and reports their exits."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from safelaunch_agent.daemon.ctl_answers import CtlAnswers
from safelaunch_agent.daemon.health_checks import GpuChecks
from safelaunch_agent.daemon.rank_probes import RankProbes
from safelaunch_agent.daemon.rank_socket import RankSocket
from safelaunch_agent.daemon.rank_starter import OnExit
from safelaunch_agent.daemon.rank_timing import RankTiming
from safelaunch_agent.daemon.shortage_watch import ShortageWatch
from safelaunch_agent.diagnosis.failures import printed_errors
from safelaunch_agent.diagnosis.failures.native_errors import find_fatal_error
from safelaunch_agent.model import events, instructions
from safelaunch_agent.model.error_kinds import what_ran_out
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.messages import LeftFile
from safelaunch_agent.model.notices import warning
from safelaunch_agent.model.rank_messages import ScriptError
from safelaunch_agent.model.timeouts import IDLE_POLL, LAST_MOMENT, POLL, Timeouts
from safelaunch_agent.model.wording import describe_end, exit_code
from safelaunch_agent.output.console import Console
from safelaunch_agent.output.logs import Logs
from safelaunch_agent.probes import process_tree, stack_dumps
from safelaunch_agent.probes.cgroup import MemoryWatch
from safelaunch_agent.probes.shared_memory import SharedMemoryWatch
from safelaunch_agent.process.guard import Guard
from safelaunch_agent.process.rank_process import RankProcess
from safelaunch_agent.system import clock
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import first_of, in_thread, spawn, within

Start = Callable[[Sequence[RankProcess], asyncio.Event, OnExit], Awaitable[None]]


class Attempt:
    def __init__(
        self,
        spec: JobSpec,
        ranks: Sequence[RankProcess],
        guard: Guard,
        rank_socket: RankSocket,
        logs: Logs,
        console: Console,
        post: Callable[[events.NodeEvent], None],
    ) -> None:
        self.ranks = ranks
        self._checkpoint_dir = spec.checkpoint_dir
        self._socket = rank_socket
        self._logs = logs
        self._console = console
        self._post = post
        self._stopped = asyncio.Event()
        self._memory = MemoryWatch()
        self._shared_memory = SharedMemoryWatch()
        self.shortages = ShortageWatch(spec.checkpoint_dir)
        self.gpus = GpuChecks(spec, lambda: {rank.rank: rank.pids for rank in ranks}, console.say)
        self.probes = RankProbes(ranks, guard, rank_socket.order, logs, post)
        self.timing = RankTiming(ranks, self.gpus, rank_socket.order, spec.slow_warning)
        self.answers = CtlAnswers(ranks, self.probes, self.timing, rank_socket.order)

    async def run(
        self, start: Start, checking: bool, timeouts: Timeouts, monitor_interval: float
    ) -> None:
        try:
            if not checking or await self._gpus_are_fit():
                await start(self.ranks, self._stopped, self._on_exit)
        except LaunchError as error:
            self._post(events.Fault(Incident(Cause.BAD_INPUT, HOST, str(error), error.exit_code)))
        for rank in self.ranks:
            if rank.pid is None:
                self._report_exit(rank, None)
        spawn(self._watch_shared_memory())
        await self.probes.watch_silent_ranks(timeouts, monitor_interval)

    def perform(self, instruction: instructions.RankInstruction) -> None:
        if isinstance(instruction, instructions.MeasureWork):
            self.probes.measure_work(instruction.local_ranks)
            return
        rank = self.ranks[instruction.local_rank]
        match instruction:
            case instructions.NotifyRank(_, number, only_if_caught):
                rank.notify(number, only_if_caught)
            case instructions.SignalRank(_, number, only_if_caught=True):
                rank.notify(number, only_if_caught=True)
            case instructions.SignalRank(_, number):
                self._stopped.set()
                rank.stop(number)
            case instructions.WarnRank(local_rank, limits_warning):
                if rank.warn(limits_warning):
                    self._post(events.RankWarned(local_rank, limits_warning))
            case instructions.LookForSave():
                spawn(self.probes.report_save(rank, instruction, self._checkpoint_dir))
            case instructions.Release(_, in_vain):
                self._socket.release(rank, in_vain)
            case instructions.OrderRank(_, order, call):
                self._socket.order(rank, order, call)
            case instructions.TakeStacks():
                if instruction.fatal:
                    self.gpus.note_failure()
                    spawn(self._note_shared_memory())
                if instruction.fatal and instruction.deep:  # it may be why the job has hung
                    self._look_for_shortages(rank, ScriptError(""))
                spawn(self.probes.report_stacks(rank, instruction))
            case instructions.Inspect() if rank.watch:
                spawn(self.probes.report_lingering(rank, rank.watch, self._logs.are_held_up()))
            case instructions.ShowHolders(_, heading) if rank.watch:
                self._console.say(warning(f"{heading}\n{rank.watch.describe()}"))

    async def find_left_in_shm(self) -> tuple[LeftFile, ...]:
        """A process that is stuck in the kernel may block the look at what it has mapped."""
        pids = [pid for rank in self.ranks for pid in rank.pids]
        try:
            return await within(LAST_MOMENT, in_thread(self._shared_memory.find_left, pids))
        except TimeoutError:
            return ()

    async def _watch_shared_memory(self) -> None:
        while not all(rank.exited for rank in self.ranks):
            await asyncio.sleep(IDLE_POLL - time.monotonic() % IDLE_POLL)  # we wake for beats then
            await self._note_shared_memory()

    async def _note_shared_memory(self) -> None:
        if names := self._shared_memory.take_unclaimed():
            pids = [rank.pid for rank in self.ranks if rank.pid and not rank.exited]
            await in_thread(self._shared_memory.claim, names, pids)

    def _look_for_shortages(self, rank: RankProcess, error: ScriptError) -> None:
        """A child or a thread may have met the error, and only printed it."""
        printed = printed_errors.find_last_printed(self._logs.end_of_stderr(rank.local_rank))
        text = f"{error.text} {printed}"
        self.shortages.note_failure(rank, replace(error, text=text, errno=what_ran_out(text)))

    async def _gpus_are_fit(self) -> bool:
        problems = await first_of(self.gpus.find_unfit(), self._stopped.wait())
        if not isinstance(problems, list):
            return False
        for problem in problems:
            self._console.say(f"preflight: {HOST} {problem}")
        if problems:
            self._post(events.Fault(Incident(Cause.NODE_BROKEN, HOST, f"preflight: {problems[0]}")))
        return not problems

    def _on_exit(self, rank: RankProcess, returncode: int | None) -> None:
        if any(map(process_tree.is_alive, rank.stopping)):
            # A shell dies of the signal at once. The script beneath it still gets its full time.
            asyncio.get_running_loop().call_later(POLL, self._on_exit, rank, returncode)
        else:
            self._report_exit(rank, returncode)

    def _report_exit(self, rank: RankProcess, returncode: int | None) -> None:
        rank.exited = True
        self._console.event("rank reaped", rank=rank.rank, returncode=returncode)
        # Beneath a wrapper, the file may hold the crash of a Python that was forgiven.
        crashed = returncode is not None and exit_code(returncode) > 128
        crash = stack_dumps.of_crash(rank.crash_file) if crashed else None
        memory_kill = self._memory.describe_kill() if returncode else None
        exited = events.RankExited(rank.local_rank, returncode, crash, memory_kill)
        if returncode:
            self.gpus.note_failure()
            stderr = self._logs.end_of_stderr(rank.local_rank)
            dead = printed_errors.find_the_dead(stderr)
            dead += stack_dumps.of_crashed_children(rank.crash_file)
            error = self._find_error(rank, returncode, stderr, crashed=crash is not None)
            if not rank.signal_received:
                self._look_for_shortages(rank, error or ScriptError(""))
            exited = replace(
                exited,
                fatal_error=error,
                dead=dead,
                dead_from_outside=printed_errors.has_lost_helper_to_outside(stderr),
                last_stack=stack_dumps.with_source(rank.last_stack),
            )
        self._post(exited)

    def _find_error(
        self, rank: RankProcess, returncode: int, stderr: str, crashed: bool
    ) -> ScriptError | None:
        """For a rank that has not told us itself."""
        error = find_fatal_error(stderr, returncode)
        if returncode > 0:
            error = error or rank.pythons.cause_of(returncode, clock.now())
        if error or crashed or rank.signal_received:
            return error
        silence = self._logs.silence_of_stderr(rank.local_rank)
        if rank.progressed_after > clock.now() - silence:  # it has trained on since
            return None
        printed = printed_errors.find_last_error(stderr, silence, returncode)
        if printed and rank.pythons.has_heard_an_end:  # it may have logged why, and then exited
            return ScriptError(describe_end(returncode), from_outside=printed.from_outside)
        return printed
