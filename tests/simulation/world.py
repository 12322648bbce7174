"""Runs the production state machines in a made-up world, where one seed decides everything.

Time, the network, the ranks and the store are simulated. The checks are in `promises.py`.
"""

import heapq
import itertools
import random

from safelaunch_agent.model import events
from safelaunch_agent.model import instructions as do
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.model.messages import AgentKilled, NodeInfo, NodeStatus
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.protocol import coordinator
from safelaunch_agent.protocol.job_state import JobTerms
from simulation import faults, promises
from simulation.host import TICK, Host

TIMEOUTS = Timeouts(heartbeat=6, barrier=3, exit=3, shutdown=2, join=8, last_call=1)


class Head:
    """The coordinator and the store. It lives and dies with the first host's agent."""

    name = "head"

    def __init__(self, world, host):
        self.world, self.host = world, host
        job = JobTerms(
            host.info, TIMEOUTS, "run", "node0:1", 2, max_restarts=world.restarts, check=world.check
        )
        self.machine = coordinator.Coordinator(job, host.clock())
        self.store_open = self.exited = self.tick_is_due = False
        self.store_number = 0
        self.verdict = None

    @property
    def running(self):
        return not (self.exited or self.host.killed)

    def handle(self, event):
        if not self.running or self.host.defer(self.handle, event):
            return
        self.tick_is_due &= not isinstance(event, events.Tick)
        self.world.log(self, "hears", event)
        if isinstance(event, AgentKilled):
            self.world.hosts[event.node_id].guard_was_heard = True
        if isinstance(event, NodeStatus):
            sender = self.world.hosts[event.node.id]
            if event.serial >= sender.newest_serial:  # the head ignores one that was overtaken
                sender.newest_serial = event.serial
                sender.note_contact(upward=True)
        for instruction in self.machine.handle(event, self.host.clock()):
            self.world.log(self, "does", instruction)
            self.perform(instruction)
        if self.machine.state.has_news and not self.tick_is_due:
            self.tick_is_due = True
            self.world.after(0.02, self.handle, events.Tick())

    def perform(self, instruction):
        world = self.world
        match instruction:
            case do.SendDirective(node_id, directive):
                host = world.hosts[node_id]
                world.send(self.host, host, host.handle, directive)
            case do.OpenStore():
                promises.store_opens(world)
                self.store_open, self.store_number = True, self.store_number + 1
            case do.CloseStore():
                promises.store_closes(world)
                world.after(world.moment(), self.end_store, self.store_number)
            case do.WriteReport(verdict):
                self.verdict = verdict
                promises.head_concludes(world, verdict)
            case do.Exit():
                self.exited = True
                world.head_is_gone()

    def end_store(self, number):
        if self.store_open and number == self.store_number:
            self.store_open = False
            self.handle(events.StoreExited("ended"))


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
        self.faults = []  # each with its host, as they have struck
        self.cuts = set()  # (from, to)
        self.hosts = {}
        self.log(
            self,
            "has",
            f"{self.least}:{self.size} nodes, {self.restarts} restarts, loss {self.loss}, "
            f"check {self.check.value}",
        )
        self.head = Head(self, self.add_host(delay=0))
        self.every_tick(self.head)
        for _ in range(pick([self.size, self.size, self.least]) - 1):
            self.add_host(delay=self.random.random())
        self.last_fault = faults.schedule(self)

    def only_victim(self, fault):
        """The host that `fault` has struck, if it is not the head and all else is well."""
        calm = self.loss == 0 and self.slowest <= 0.1 and [f for f, _ in self.faults] == [fault]
        return self.faults[0][1] if calm and self.faults[0][1] is not self.head.host else None

    def add_host(self, delay):
        name = f"node{len(self.hosts)}"
        info = NodeInfo(name, "job", name, self.least, self.size, self.ranks, sort_key=name)
        self.hosts[name] = host = Host(self, info, TIMEOUTS, self.now + delay)
        self.after(delay, self.every_tick, host)
        return host

    def every_tick(self, process):
        if process.running:
            if not getattr(process, "host", process).paused:
                process.handle(events.Tick())
            self.after(TICK, self.every_tick, process)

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
        while self._queue:
            self.now, _, action, arguments = heapq.heappop(self._queue)
            self.steps += 1
            action(*arguments)
            promises.after_each_step(self)
        promises.at_the_end(self)
        return self
