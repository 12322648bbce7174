"""Thousands of nodes. The head is a real `safelaunch`; the others share two processes.

Those find the head and run the real state machine over real, encrypted sockets on loopback. Only
their ranks are simulated.
"""

import asyncio
import contextlib
import multiprocessing
import operator
import os
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import psutil
import zmq

from benchmarks.jobs import cpu_seconds, free_port, running
from safelaunch_agent.model import events, instructions
from safelaunch_agent.model.job_spec import Rendezvous
from safelaunch_agent.model.messages import NodeInfo
from safelaunch_agent.model.rank_messages import Arrived, Returned
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.net.encryption import Keys
from safelaunch_agent.net.head_search import HeadSearch
from safelaunch_agent.net.node_socket import NodeSocket
from safelaunch_agent.protocol.node import Node

RANKS, PROCESSES, SECRET = 8, 2, "benchmark"
TICK = 1.0  # an agent's is shorter, but that shows only in its own CPU time
GIVE_UP_AFTER = 120


class SimulatedAgent:
    def __init__(self, number: int, nodes: int) -> None:
        name = f"node{number}"
        self._info = NodeInfo(name, "none", name, nodes, nodes, RANKS, sort_key=name)
        self._events: list[events.NodeEvent] = []
        self.started, self.verdict = asyncio.Event(), asyncio.get_running_loop().create_future()

    async def run(self, port: int, keys: Keys) -> None:
        rendezvous = Rendezvous(
            2, self._info.max_nodes, "none", "none", ports=(port,), is_head=False
        )
        head = await HeadSearch(rendezvous, GIVE_UP_AFTER, print, True).find_head()
        self._to_head = NodeSocket(head.control, keys, self.post)
        self._node = Node(self._info, "head", Timeouts(), (), time.monotonic())
        while not self.verdict.done():
            self.post(events.Tick())
            await asyncio.sleep(TICK)

    def post(self, *news: events.NodeEvent) -> None:
        if not self._events:
            asyncio.get_running_loop().call_soon(self._flush)
        self._events += news

    def finish_scripts(self) -> None:
        reports = Returned(0), Arrived(1, exiting=True)
        self.post(*(events.RankSaid(rank, each) for rank in range(RANKS) for each in reports))

    def _flush(self) -> None:
        news, self._events = self._events, []
        for instruction in () if self.verdict.done() else self._node.handle(news, time.monotonic()):
            match instruction:
                case instructions.SendStatus(status):
                    self._to_head.send(status)
                case instructions.StartRanks():
                    self.started.set()
                case instructions.Release(rank):
                    self.post(events.RankExited(rank, 0))
                case instructions.Sweep():
                    self.post(events.Swept())
                case instructions.Exit(verdict):
                    self.verdict.set_result(verdict)


def _host_agents(numbers: range, nodes: int, port: int, parent: Connection) -> None:
    async def main() -> None:
        context, keys = zmq.Context.instance(), Keys.from_secret(SECRET.encode())
        context.max_sockets = 4 * len(numbers) + 16
        agents = [SimulatedAgent(number, nodes) for number in numbers]
        parent.send("ready")
        parent.recv()
        tasks = [asyncio.ensure_future(agent.run(port, keys)) for agent in agents]
        for agent in agents:
            await agent.started.wait()
        parent.send("joined")
        await asyncio.to_thread(parent.recv)
        for agent in agents:
            agent.finish_scripts()
        parent.send([(await agent.verdict).exit_code for agent in agents])
        await asyncio.gather(asyncio.to_thread(parent.recv), *tasks)
        os._exit(0)

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    asyncio.run(main())


class TookTooLong(Exception):
    pass


def _ask(children: list[Connection]) -> list:
    deadline = time.monotonic() + GIVE_UP_AFTER
    for child in children:
        child.send("go on")
    if not all(child.poll(max(deadline - time.monotonic(), 0)) for child in children):
        raise TookTooLong
    return [child.recv() for child in children]


@contextlib.contextmanager
def _crowd(target, first: int, nodes: int, port: int):
    children, processes = [], []
    try:
        for index in range(PROCESSES):
            ours, theirs = multiprocessing.Pipe()
            arguments = range(first + index, nodes, PROCESSES), nodes, port, theirs
            processes.append(multiprocessing.Process(target=target, args=arguments))
            processes[-1].start()
            theirs.close()
            children.append(ours)
        for child in children:
            child.recv()
        yield children
    finally:
        for process in processes:
            process.kill()
            process.join()


def simulate(nodes: int, steady_for: float) -> tuple[float, float, float]:
    """Seconds to join, the head's share of a core in between, and seconds to end."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, _crowd(_host_agents, 1, nodes, port) as children:
        os.mkfifo(gate := f"{folder}/gate")
        held = os.open(gate, os.O_RDWR)
        options = f"--nnodes={nodes}", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"
        command = "safelaunch", *options, "--no-python", "sh", "-c", f"read line <{gate}"
        with running(*command, SAFELAUNCH_SECRET=SECRET) as head:
            agent = psutil.Process(head.pid)
            while not any(each.laddr.port == port for each in agent.net_connections("tcp")):
                time.sleep(0.01)
            began = time.monotonic()
            _ask(children)
            joined, before = time.monotonic() - began, cpu_seconds([agent])
            time.sleep(steady_for)
            cpu, began = cpu_seconds([agent]) - before, time.monotonic()
            os.write(held, b"\n")
            codes = {code for each in _ask(children) for code in each}
        assert codes == {0}, "a node was lost"
        os.close(held)
        return joined, 100 * cpu / (steady_for or 1), time.monotonic() - began


def _host_handlers(numbers: range, nodes: int, port: int, parent: Connection) -> None:
    from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # as we start no store for workers here
    handlers = [
        registry.get_rendezvous_handler(
            RendezvousParameters(
                "c10d", f"127.0.0.1:{port}", "x", nodes, nodes, is_host=number == 0
            )
        )
        for number in numbers
    ]
    parent.send("ready")
    for step in ("next_rendezvous", "shutdown"):
        parent.recv()
        with ThreadPoolExecutor(len(handlers)) as pool:
            list(pool.map(operator.methodcaller(step), handlers))
        parent.send("done")
    parent.recv()


class AtLeast(float):
    """The time after which a measurement was given up."""


def meet_and_part(launcher: str, nodes: int) -> float:
    if launcher == "safelaunch":
        joined, _, ended = simulate(nodes, steady_for=0)
        return joined + ended
    with _crowd(_host_handlers, 0, nodes, free_port()) as children:
        began = time.monotonic()
        try:
            _ask(children)
            _ask(children)
        except TookTooLong:
            return AtLeast(time.monotonic() - began)
        return time.monotonic() - began
