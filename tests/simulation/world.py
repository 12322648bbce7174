"""Runs the production state machines in a made-up world, where one seed decides everything.

Time, the network, the ranks and the store are simulated. The checks are in `promises.py`,
the other `*_promises.py`, `slurm.py`, `etcd.py` and `checkpoints.py`.
"""

import contextlib
import heapq
import itertools
import math
import random
import signal
from dataclasses import replace
from unittest import mock

import msgspec

from safelaunch_agent.model import events, pace
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.model.messages import NodeInfo
from safelaunch_agent.model.timeouts import Timeouts
from simulation import (
    checkpoints,
    faults,
    fencing_promises,
    hang_promises,
    promises,
    recovery_promises,
    slurm,
)
from simulation.etcd import Etcd
from simulation.head import Head
from simulation.host import Host

TIMEOUTS = Timeouts(
    heartbeat=6,
    barrier=3,
    exit=3,
    shutdown=2,
    join=8,
    last_call=1,
    hang_warning=4,
    ends_stopped_ranks=True,
)
HANG_TIMEOUT = 12
STOP_SIGNALS = [
    *[(signal.SIGTERM, signal.SIGINT)] * 4,
    (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1),
    (signal.SIGINT, signal.SIGHUP),
]
SHARE_THAT_TRAINS = 0.2  # such a schedule costs several times as much


class World:
    name = "world"

    def __init__(self, seed, transcript=None):
        self.random, self.transcript = random.Random(seed), transcript
        self.now, self.steps = 0.0, 0
        self._queue, self._order = [], itertools.count()
        pick = self.random.choice
        self.size = pick([1, 2, 2, 2, 3, 3, 4, 5]) if seed % 100 else self.random.randint(6, 64)
        self.least = self.size if self.random.random() < 0.6 else self.random.randint(1, self.size)
        self.ranks, self.restarts = pick([1, 1, 2]), pick([0, 0, 1, 2])
        self.loss, self.slowest = pick([0, 0, 0.1]), pick([0.01, 0.1, 0.8])
        self.check = pick([Check.NONE, Check.NONE, Check.FIRST])
        self.stop_signals, self.timeouts = pick(STOP_SIGNALS), TIMEOUTS
        self.trains = self.size <= 5 and self.random.random() < SHARE_THAT_TRAINS
        if self.trains:
            hang, only_warns = pick([HANG_TIMEOUT, math.inf]), self.random.random() < 0.25
            self.timeouts = replace(TIMEOUTS, hang=hang, only_warns=only_warns)
        self.recovers = seed % 4 == 3 and self.size <= 8  # then the head runs alone on node0
        if self.recovers and seed % 8 == 7:  # a rank's grace then outlasts the head's patience
            self.timeouts = replace(self.timeouts, shutdown=6)
        if seed % 16 in (6, 14, 15) and not self.trains:  # and here a lease
            self.timeouts = replace(self.timeouts, shutdown=12)
        self.may_be_preempted = seed % 7 == 5 and signal.SIGTERM in self.stop_signals
        if self.may_be_preempted:
            self.timeouts = replace(self.timeouts, after_term=slurm.AFTER_TERM)
        self.has_etcd = seed % 16 == 6 and not self.may_be_preempted
        self.slurm, self.longest_save = slurm.Slurm(self), 1.5
        self.checkpoints = checkpoints.Checkpoints(self)
        self.spares = pick([0, 1, 1, 2]) if self.recovers else 0
        self.restarts += 3 * self.recovers
        self.has_long_attempt = self.recovers or seed % 4 == 2  # it may outlast a lease
        self.is_open = seed % 3 == 0 and not self.recovers  # it has no secret
        self.is_large = seed % 13 in (3, 5)
        self.prepares_restarts = seed % 17 < 2
        self.bad_rank = None  # it fails wherever it runs
        self.fails_from_outside = lambda rank: False
        self.trainings = {}  # by attempt
        self.culprit = None  # the rank that holds the job for good, and since when
        self.suspended_at, self._suspended_for = None, 0.0
        self.signals = {}  # when each of those for the ranks first came to an agent
        self.faults = []  # each with its host, as they have struck
        self.longest_outage = 0.0  # of a pause or a partition
        self.cuts = set()  # (from, to)
        self.for_good = set()  # those of them that never heal
        self.hosts = {}
        self.log(
            self,
            "has",
            f"{self.least}:{self.size} nodes, {self.restarts} restarts, loss {self.loss}, "
            f"check {self.check.value}, hang timeout {self.timeouts.hang}"
            f"{f', recovers with {self.spares} spares' * self.recovers}"
            f"{', only warns' * self.timeouts.only_warns}{', trains' * self.trains}"
            f"{', is paced as a large job' * self.is_large}",
        )
        with self._scaled():
            self._populate(seed)

    def _populate(self, seed):
        pick = self.random.choice
        self.head = Head(self, self.add_host(delay=0))
        self.every_tick(self.head)
        self.etcd = Etcd(self) if self.has_etcd else None
        for _ in range(
            self.size + self.spares
            if self.recovers
            else pick([self.size, self.size, self.least]) - 1
        ):
            self.add_host(delay=self.random.random())
        self.planned_faults, self.last_fault = faults.schedule(self)
        if (
            seed % 2 and not self.recovers and "a_node_joins" not in self.planned_faults
        ):  # as in one step of SLURM's
            state = self.head.machine.state
            state.terms = replace(state.terms, agents=len(self.hosts))

    def _scaled(self):
        """Each node of a large job counts for a thousand."""
        if not self.is_large:
            return contextlib.nullcontext()
        return mock.patch.multiple(pace, STEP=1, BEATS_PER_SECOND=pace.BEATS_PER_SECOND / 1000)

    @property
    def time_awake(self):
        return (self.suspended_at or self.now) - self._suspended_for

    def resume(self):
        self._suspended_for += self.now - self.suspended_at
        self.suspended_at = None

    @property
    def is_calm(self):
        return self.loss == 0 and self.slowest <= 0.1

    def only_fault(self, *names):
        """Whether one of these has struck, once, and all else is well."""
        return self.is_calm and len(self.faults) == 1 and self.faults[0][0] in names

    def only_victim(self, fault):
        """The host that `fault` has struck, if it is not the head and all else is well."""
        host = self.faults[0][1] if self.only_fault(fault) else None
        return None if host is self.head.host else host

    def note_fault(self, name, host):
        self.log(host, "suffers", name)
        self.faults.append((name, host))

    def note_signal(self, number):
        self.signals.setdefault(number, self.now)

    def ranks_of(self, attempt):
        blocks = (host.placements.get(attempt) for host in self.hosts.values())
        return [rank for _, ranks in filter(None, blocks) for rank in ranks]

    @property
    def all_ranks(self):
        blocks = (block for host in self.hosts.values() for block in host.placements.values())
        return [rank for _, ranks in blocks for rank in ranks]

    def add_host(self, delay):
        name = f"node{len(self.hosts)}"
        info = NodeInfo(name, "job", name, self.least, self.size, self.ranks, sort_key=name)
        may_host = self.recovers or not self.hosts
        info = msgspec.structs.replace(info, store_port=2 * may_host)
        self.hosts[name] = host = Host(self, info, self.now + delay)
        self.after(delay, self.every_tick, host)
        return host

    def every_tick(self, process):
        if process.running:
            if not getattr(process, "host", process).paused:
                process.handle(events.Tick())
            self.after(self.timeouts.beat_interval, self.every_tick, process)

    def after(self, delay, action, *arguments):
        heapq.heappush(self._queue, (self.now + delay, next(self._order), action, arguments))

    def moment(self):
        return self.random.random() * 0.2

    def send(self, source, target, deliver, message):
        """Between hosts a message may be late, and so overtaken, or lost, or come twice."""
        if source is target:
            self.after(0, deliver, message)
            return
        other = target if source is self.head.host else source
        if (source.name, target.name) in self.cuts or self.random.random() < self.loss:
            other.note_loss(message)
            return
        for _ in range(1 + (self.random.random() < self.loss)):
            self.after(self.random.random() * self.slowest, deliver, message)

    def head_is_gone(self):
        for host in self.hosts.values():
            if host is not self.head.host:
                self.after(self.slowest + 0.1, self.refuse_connection, host)

    def refuse_connection(self, host):
        if not {(host.name, "node0"), ("node0", host.name)} & self.cuts:
            host.handle(events.HeadGone())

    def log(self, who, verb, what):
        if self.transcript is not None:
            self.transcript.add(self.now, who.name, verb, what)

    def run(self):
        with self._scaled():
            return self._run()

    def _run(self):
        while self._queue:
            self.now, _, action, arguments = heapq.heappop(self._queue)
            self.steps += 1
            action(*arguments)
            promises.after_each_step(self)
        promises.at_the_end(self)
        hang_promises.at_the_end(self)
        fencing_promises.at_the_end(self)
        slurm.at_the_end(self)
        checkpoints.at_the_end(self)
        if self.recovers:
            recovery_promises.at_the_end(self)
        return self
