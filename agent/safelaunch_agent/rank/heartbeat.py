"""The thread that beats, and carries out the agent's orders."""

import math
import signal
import threading
import time

import zmq
from msgspec.structs import replace

from safelaunch_agent.protocol.rank_messages import (
    Beat,
    Evidence,
    Hello,
    InSections,
    Order,
    OrderMessage,
    RankConfig,
)
from safelaunch_agent.protocol.standings import Section
from safelaunch_agent.protocol.wording import printable
from safelaunch_agent.rank import background, progress, sampling, stacks
from safelaunch_agent.rank.ending import DESTROY_TIMEOUT, Ending
from safelaunch_agent.rank.groups import Groups
from safelaunch_agent.rank.link import REPLY_TIMEOUT, Link, receive_order
from safelaunch_agent.rank.meter import Meter
from safelaunch_agent.rank.stop_request import StopRequest
from safelaunch_agent.rank.waits import WaitFinder

WAKE_ADDRESS = "inproc://wake"
STOP_TIMEOUT = 2.0


def open_sections() -> InSections:
    changes, sections = progress.sections
    named = {key: Section(printable(name), timeout) for key, (name, timeout) in sections.items()}
    return InSections(changes, named)


class Heartbeat:
    def __init__(
        self,
        config: RankConfig,
        link: Link,
        groups: Groups,
        meter: Meter,
        waits: WaitFinder,
        ending: Ending,
        stop_request: StopRequest,
    ) -> None:
        self._config = config
        self._link = link
        self._ending = ending
        self._stop_request = stop_request
        self._meter = meter
        self._waits = waits
        self._groups = groups
        self._socket = link.open()
        self._wake = self._socket.context.socket(zmq.PULL)
        self._wake.bind(WAKE_ADDRESS)
        self._sampling: sampling.Sampling | None = None
        self._known = threading.Event()
        self._stopped = threading.Lock()

    def start(self) -> None:
        self._stopped.acquire()
        background.start_thread(self._run)
        # Or a script that takes the GIL for good on its first line would stay unknown to the agent.
        self._known.wait(REPLY_TIMEOUT)

    def stop(self) -> None:
        """A thread that wakes during finalisation is ended by force, wherever it stands."""
        if not self._link.inherited:
            with self._wake.context.socket(zmq.PUSH) as waker:
                waker.linger = 0
                waker.connect(WAKE_ADDRESS)
                waker.send(b"")
                self._stopped.acquire(timeout=STOP_TIMEOUT)

    def _run(self) -> None:
        # Sent to this thread, it cuts none of the script's system calls short.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [stacks.STACK_SIGNAL])
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._wake, zmq.POLLIN)
        interval, next_beat = self._config.beat_interval, 0.0
        with self._socket, self._wake:
            self._link.send(self._socket, self._beat())
            self._link.send(self._socket, Hello())
            while True:
                pause = sampling.INTERVAL if self._sampling else next_beat - time.monotonic()
                ready = dict(poller.poll(max(math.ceil(1000 * pause), 0)))
                if self._wake in ready:
                    break
                now = time.monotonic()
                if now >= next_beat or ready:
                    self._link.send(self._socket, self._beat())
                    # All ranks beat at once, so a step is held up once and the agent wakes once.
                    next_beat = now + interval - now % interval
                if ready:
                    self._known.set()
                    if message := receive_order(self._socket):
                        self._obey(message)
                if self._sampling and (sample := self._sampling.look()):
                    self._sampling = None
                    self._link.send(self._socket, sample)
                if now > self._ending.destroy_deadline:
                    text = f"its destroy took over {DESTROY_TIMEOUT:g} s; it exits without"
                    background.warn(self._config.rank, text)
                    self._ending.exit_now()
        self._stopped.release()

    def _obey(self, message: OrderMessage) -> None:
        match order := message.order:
            case Order.PROBE | Order.SURVEY:
                self._link.send(self._socket, self._gather_evidence(order is Order.SURVEY))
            case Order.SAMPLE:
                self._sampling = self._sampling or sampling.Sampling(self._meter)
            case Order.STOP_WAITING:
                self._ending.stop_waiting()
            case Order.EXIT_NOW:
                self._ending.exit_now()
            case _:
                self._stop_request.obey(message)

    def _beat(self) -> Beat:
        self._meter.measure()
        own = threading.get_native_id()
        return Beat(
            hash((self._meter.progress, progress.beats)),
            self._meter.waiting,
            self._meter.gpu_waits_ended,
            initialised=self._groups.ever_initialised,
            calls_heartbeat=progress.beats > 0,
            step=progress.step if -(2**63) <= (progress.step or 0) < 2**63 else None,
            own_threads=(own, *(each for each in background.native_ids if each != own)),
            sections=open_sections() if progress.sections[0] else None,
        )

    def _gather_evidence(self, survey: bool) -> Evidence:
        wants_threads = survey or self._ending.begun
        threads = stacks.view_threads(self._ending.joining_threads) if wants_threads else ()
        evidence = self._waits.look(self._ending.at_barrier, now=survey)
        return replace(evidence, threads=threads, surveyed=survey)
