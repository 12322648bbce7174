"""Thousands of nodes in a few processes, each with a real, encrypted connection to the head.

A state machine for each would take more cores than the machine has. So the nodes of a cohort share
one real `Node`. It gets a directive once all of them have it, and each sends what it says, with
its own name and ranks. To the head they are separate nodes that happen to speak together.
"""

import asyncio
import itertools
import os
import random
import resource
import signal
import socket
import time
from functools import partial
from multiprocessing.connection import Connection

import msgspec
import zmq
from msgspec.structs import replace

from benchmarks.simulated_ranks import RANKS, SimulatedRanks
from safelaunch_agent.diagnosis.slowness import tally
from safelaunch_agent.model import events
from safelaunch_agent.model import instructions as do
from safelaunch_agent.model.ctl_messages import CtlQuery
from safelaunch_agent.model.greeting import Greeting
from safelaunch_agent.model.incidents import Verdict
from safelaunch_agent.model.messages import Directive, NodeInfo, NodeStatus
from safelaunch_agent.model.set_up import DRIVER, NodeFacts, Port
from safelaunch_agent.model.stacks import Stacks
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.net import named_port
from safelaunch_agent.net.encryption import Keys
from safelaunch_agent.net.node_socket import NodeSocket
from safelaunch_agent.node.node import Node
from safelaunch_agent.system.tasks import spawn

SECRET, HOST = "benchmark", "127.0.0.1"
TIMEOUTS = Timeouts(hang=40)
ROUND = 60  # half of the default --slow-warning
FACTS = NodeFacts(
    "",
    RANKS,
    versions={DRIVER: "570.86.15"},
    ports=tuple(Port(f"mlx5_{n}", 1, rate=400) for n in range(8)),
)


class Cohort:
    def __init__(self, numbers: range, nodes: int) -> None:
        names = (f"node{number}" for number in numbers)
        self._infos = [NodeInfo(n, "none", n, nodes, nodes, RANKS, sort_key=n) for n in names]
        self._sockets: list[NodeSocket] = []
        self._events: list[events.NodeEvent] = []
        self._unheard: dict[int, Directive] = {}  # by the node's index
        self._queries = 0
        self._has_heard = False
        self._statuses: list[NodeStatus] = []
        self.ranks: SimulatedRanks | None = None
        self.connected, self.started = asyncio.Event(), asyncio.Event()
        self.verdict: asyncio.Future[Verdict] = asyncio.Future()

    async def run(self, port: int, keys: Keys) -> None:
        for index in range(len(self._infos)):
            control = _find_head(port)
            self._sockets.append(NodeSocket(control, keys, partial(self._hear, index), self._ask))
        self.connected.set()
        self._node = Node(self._infos[0], "head", TIMEOUTS, [signal.SIGTERM], time.monotonic())
        while not self.verdict.done():
            if self.ranks:
                self.ranks.beat()
            self.post(events.Tick())
            await asyncio.sleep(TIMEOUTS.beat_interval * random.uniform(0.8, 1))

    def post(self, *news: events.NodeEvent) -> None:
        if not self._events:
            asyncio.get_running_loop().call_soon(self._flush)
        self._events += news

    def _hear(self, index: int, event: events.NodeEvent) -> None:
        if not isinstance(event, Directive) or (event.verdict and not event.placement):
            self.post(event)  # one node's trouble is the cohort's
            return
        self._unheard[index], self._has_heard = event, True
        all_have_one = len(self._unheard) == len(self._infos)
        if all_have_one and len({each.serial for each in self._unheard.values()}) == 1:
            self.post(self._unheard[0])
            self._unheard.clear()

    def _ask(self, query: CtlQuery) -> None:
        self._queries += 1
        if self._queries % len(self._infos) == 0:
            spawn(self._answer(query))

    async def _answer(self, query: CtlQuery) -> None:
        answer = await self.ranks.answer(query)
        for index, (info, to_head) in enumerate(zip(self._infos, self._sockets, strict=True)):
            by = RANKS * index
            ranks, stacks = _moved(answer.ranks, by), _moved_stacks(answer.stacks, by)
            to_head.send(replace(answer, node_id=info.id, ranks=ranks, stacks=stacks))

    async def _keep_sending_times(self) -> None:
        """One round at the full rate of samples, and then rough ones."""
        for number in itertools.count():
            await asyncio.sleep(ROUND)
            times = self.ranks.times(ROUND)
            times = tally.in_brief(times) if number else times
            for index, (info, to_head) in enumerate(zip(self._infos, self._sockets, strict=True)):
                ranks = _moved(times.ranks, RANKS * index)
                to_head.send(replace(times, node_id=info.id, host=info.host, ranks=ranks))

    def _flush(self) -> None:
        news, self._events = self._events, []
        for instruction in () if self.verdict.done() else self._node.handle(news, time.monotonic()):
            match instruction:
                case do.SendStatus(status):
                    self._send(status)
                case do.StartRanks(placement):
                    self.ranks = SimulatedRanks(placement, self.post)
                    self.started.set()
                    spawn(self._keep_sending_times())
                case do.Sweep():
                    self.post(events.Swept())
                case do.Exit(verdict):
                    self.verdict.set_result(verdict)
                case _ if self.ranks:
                    self.ranks.perform(instruction)

    def _send(self, status: NodeStatus) -> None:
        if not self._statuses or self._statuses[0].serial != status.serial:
            self._statuses = [_as_from(status, *each) for each in enumerate(self._infos)]
        for own, to_head in zip(self._statuses, self._sockets, strict=True):
            facts = None if self._has_heard else replace(FACTS, host=own.node.host)
            to_head.send(replace(own, clock=status.clock, facts=facts))


def _find_head(port: int) -> tuple[str, int]:
    """With the connections that `HeadSearch` makes, at a fraction of its cost."""
    with socket.create_connection((HOST, port), named_port.TIME_TO_ANSWER) as named:
        named.sendall(named_port.GREETING_REQUEST)
        greeting = msgspec.json.decode(named.recv(4096)[8:], type=Greeting)
    socket.create_connection((HOST, greeting.control_port), named_port.TIME_TO_ANSWER).close()
    return HOST, greeting.control_port


def _as_from(status: NodeStatus, index: int, info: NodeInfo) -> NodeStatus:
    by = RANKS * index
    return replace(
        status,
        node=info,
        unfinished=tuple([rank + by for rank in status.unfinished]),
        demands=_moved(status.demands, by),
        still_ranks=tuple(
            replace(each, rank=each.rank + by, group_rank=each.group_rank and each.group_rank + by)
            for each in status.still_ranks
        ),
        stacks=_moved_stacks(status.stacks, by),
        ends=_moved(status.ends, by),
    )


def _moved(items: tuple, by: int) -> tuple:
    return tuple([replace(each, rank=each.rank + by) for each in items])


def _moved_stacks(stacks: tuple[Stacks, ...], by: int) -> tuple[Stacks, ...]:
    return tuple(Stacks(tuple(rank + by for rank in each.ranks), each.threads) for each in stacks)


def host(blocks: list[range], nodes: int, port: int, parent: Connection) -> None:
    """Runs a cohort for each block of node numbers."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    zmq.Context.instance().max_sockets = hard
    asyncio.run(_obey(blocks, nodes, port, parent))


async def _obey(blocks: list[range], nodes: int, port: int, parent: Connection) -> None:
    asyncio.get_running_loop().set_exception_handler(_crash)
    cohorts, keys = [Cohort(each, nodes) for each in blocks], Keys.from_secret(SECRET.encode())
    answer: object = "ready"
    while True:
        parent.send(answer)
        verb, *arguments = await asyncio.to_thread(parent.recv)
        for cohort in cohorts:
            if verb == "join":
                spawn(cohort.run(port, keys))
                await cohort.connected.wait()
            elif verb == "terminate":
                cohort.post(events.Signalled(signal.SIGTERM))
            elif verb != "wait":
                getattr(cohort.ranks, verb)(*arguments)
        if verb == "join":
            answer = [await each.started.wait() for each in cohorts]
        elif verb != "stall":
            answer = [await each.verdict for each in cohorts]


def _crash(loop: asyncio.AbstractEventLoop, context: dict) -> None:
    loop.default_exception_handler(context)
    os._exit(1)
