"""The thread that beats, and carries out the agent's orders."""

import _thread
import signal
import sys
import time

from msgspec.structs import replace

from safelaunch_agent.model.rank_messages import (
    Beat,
    Evidence,
    Hello,
    InSections,
    Order,
    OrderMessage,
    RankConfig,
    Section,
    Threads,
)
from safelaunch_agent.model.timeouts import LAST_MOMENT
from safelaunch_agent.model.wording import printable
from safelaunch_agent.rank import background, progress
from safelaunch_agent.rank.ending.sequence import DESTROY_TIMEOUT, Ending
from safelaunch_agent.rank.evidence import ddp, futures, managers, positions, stacks
from safelaunch_agent.rank.evidence.dump_files import DumpFiles
from safelaunch_agent.rank.evidence.meter import Meter
from safelaunch_agent.rank.evidence.waits import WaitFinder
from safelaunch_agent.rank.groups.default_group import Groups
from safelaunch_agent.rank.hooks import C10D
from safelaunch_agent.rank.link.agent_link import AgentLink
from safelaunch_agent.rank.link.stop_request import StopRequest
from safelaunch_agent.rank.timing import collectives
from safelaunch_agent.rank.timing.sampler import Sampler


def open_sections() -> InSections:
    changes, sections = progress.sections
    named = {key: Section(printable(name), timeout) for key, (name, timeout) in sections.items()}
    return InSections(changes, named)


class Heartbeat:
    def __init__(
        self,
        config: RankConfig,
        link: AgentLink,
        groups: Groups,
        meter: Meter,
        waits: WaitFinder,
        ending: Ending,
        stop_request: StopRequest,
        dump_files: DumpFiles,
    ) -> None:
        self._config = config
        self._link = link
        self._ending = ending
        self._stop_request = stop_request
        self._meter = meter
        self._waits = waits
        self._groups = groups
        self._dump_files = dump_files
        self._sampler = Sampler(config, meter, link.post)
        self._starting, self._running = _thread.allocate_lock(), _thread.allocate_lock()

    def start(self, nested: bool) -> None:
        self._link.post(Hello(nested))
        self._running.acquire()
        self._starting.acquire()
        background.start_thread(self._run)
        # Or a script that takes the GIL for good on its first line would never have beaten.
        self._starting.acquire(timeout=LAST_MOMENT)

    def stop(self) -> None:
        """A thread that wakes during finalisation is ended by force, wherever it stands."""
        self._link.shut()
        self._running.acquire(timeout=LAST_MOMENT)

    def _run(self) -> None:
        with self._link.giving_up_on_error():
            # Sent to this thread, it cuts none of the script's system calls short.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [self._config.stack_signal])
            try:
                self._link.post(self._beat(with_stack=False))  # the script has not begun
            finally:
                self._starting.release()
            self._beat_and_obey()
        self._link.close()
        self._stop_request.release()
        self._running.release()

    def _beat_and_obey(self) -> None:
        interval = self._config.beat_interval
        next_beat = 0.0
        while self._link.is_open:
            orders = self._link.receive(min(next_beat, self._sampler.due) - time.monotonic())
            now = time.monotonic()
            if now >= self._sampler.due:
                self._sampler.sample(now)
            if now >= next_beat or orders:
                self._link.post(self._beat())
                self._sampler.on_beat(now)
                # All ranks beat at once, so a step is held up once and the agent wakes once.
                next_beat = now + interval - now % interval
            for order in orders:
                self._obey(order)
            if now > self._ending.destroy_deadline:
                text = f"its destroy took over {DESTROY_TIMEOUT:g} s; it exits without"
                background.warn(self._config.rank, text)
                self._ending.exit_now()

    def _obey(self, message: OrderMessage) -> None:
        match order := message.order:
            case Order.PROBE | Order.STACKS:
                self._link.post(self._gather_evidence(order is Order.STACKS))
            case Order.LAST_STACKS:
                self._link.post(_add_ddps_state(self._gather_evidence(with_stacks=True)))
            case Order.THREADS:
                threads = stacks.view_threads(self._ending.joining_threads)
                self._link.post(Threads(threads, futures.unread()))
            case Order.SAMPLE:
                self._sampler.request(message.call, time.monotonic())
            case Order.SPREAD_SAMPLES:
                self._sampler.spread_over(message.call / 1000)
            case Order.TIME_COLLECTIVES:
                seconds, post = message.call / 1000, self._link.post
                self._waits.nccl.read_times(lambda each: post(collectives.of_last(seconds, each)))
            case Order.STOP_WAITING:
                self._ending.stop_waiting()
            case Order.EXIT_NOW:
                self._ending.exit_now()
            case _:
                self._stop_request.obey(message)

    def _beat(self, with_stack: bool = True) -> Beat:
        self._dump_files.reopen_if_closed()
        self._meter.measure()
        own = _thread.get_native_id()
        return Beat(
            hash((self._meter.progress, progress.beats)),
            self._meter.waiting,
            self._meter.gpu_waits_ended + self._groups.graphs.replays,
            initialised=self._groups.ever_initialised,
            has_torch=C10D in sys.modules,
            calls_heartbeat=progress.beats > 0,
            step=progress.own_step(),
            own_threads=(own, *(each for each in background.native_ids if each != own)),
            sections=open_sections() if progress.sections[0] else None,
            stack=stacks.of_main() if with_stack else (),
        )

    def _gather_evidence(self, with_stacks: bool) -> Evidence:
        wants_threads = with_stacks or self._ending.begun
        threads = stacks.view_threads(self._ending.joining_threads) if wants_threads else ()
        evidence = self._waits.look(self._ending.at_barrier, now=with_stacks)
        servers = managers.private_managers() if self._ending.begun else ()
        evidence = replace(evidence, threads=threads, with_stacks=with_stacks, managers=servers)
        return replace(evidence, unread=futures.unread()) if with_stacks else evidence


def _add_ddps_state(evidence: Evidence) -> Evidence:
    if not (evidence.threads and (main := positions.of_main())):
        return evidence
    state = ddp.of_wrapping(main) or ddp.of_training(main, evidence.is_held or evidence.at_barrier)
    first, *others = evidence.threads
    return replace(
        evidence, threads=(replace(first, stack=replace(first.stack, ddp=state)), *others)
    )
