"""The thread that beats, and carries out the agent's orders."""

import contextlib
import os
import threading
import time

import zmq
from msgspec.structs import replace

from safelaunch_agent.protocol.rank_messages import Beat, Evidence, Order, RankConfig
from safelaunch_agent.rank import background, stacks
from safelaunch_agent.rank.ending import DESTROY_TIMEOUT, Ending
from safelaunch_agent.rank.groups import Groups
from safelaunch_agent.rank.link import Link
from safelaunch_agent.rank.waits import WaitFinder

WAKE_ADDRESS = "inproc://wake"
STOP_TIMEOUT = 2.0


class Heartbeat:
    def __init__(self, config: RankConfig, link: Link, groups: Groups, ending: Ending) -> None:
        self._config = config
        self._link = link
        self._ending = ending
        self._waits = WaitFinder(config.rank, groups)
        self._socket = link.open()
        self._wake = self._socket.context.socket(zmq.PULL)
        self._wake.bind(WAKE_ADDRESS)
        self._stopped = threading.Lock()
        self._blind = False

    def start(self) -> None:
        self._stopped.acquire()
        background.start_thread(self._run)

    def stop(self) -> None:
        """A thread that wakes during finalisation is ended by force, wherever it stands."""
        if not self._link.inherited:
            with self._wake.context.socket(zmq.PUSH) as waker:
                waker.linger = 0
                waker.connect(WAKE_ADDRESS)
                waker.send(b"")
                self._stopped.acquire(timeout=STOP_TIMEOUT)

    def _run(self) -> None:
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._wake, zmq.POLLIN)
        ready: dict[object, int] = {}
        with self._socket, self._wake:
            while self._wake not in ready:
                if self._socket in ready:
                    self._obey(Order(self._socket.recv()))
                self._link.send(self._socket, Beat())
                if time.monotonic() > self._ending.destroy_deadline:
                    self._warn(f"its destroy took over {DESTROY_TIMEOUT:g} s; it exits without")
                    self._ending.exit_now()
                ready = dict(poller.poll(int(1000 * self._config.beat_interval)))
        self._stopped.release()

    def _obey(self, order: Order) -> None:
        match order:
            case Order.PROBE:
                self._link.send(self._socket, self._gather_evidence())
            case Order.STOP_WAITING:
                self._ending.stop_waiting()
            case Order.EXIT_NOW:
                self._ending.exit_now()

    def _gather_evidence(self) -> Evidence:
        evidence = Evidence()
        try:
            if not self._blind:
                evidence = self._waits.look(self._ending.at_barrier)
        except Exception as error:  # from torch's private parts; the script must not suffer
            self._blind = True
            self._warn(f"cannot see its collectives in this torch: {error!r}")
        threads = stacks.view_threads(self._ending.joining_threads) if self._ending.begun else ()
        return replace(evidence, threads=threads, own_threads=tuple(background.native_ids))

    def _warn(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"safelaunch: warning: rank {self._config.rank}: {text}\n".encode())
