"""The real state machines, wired together with a clock and a network that the test controls."""

import signal
from collections import deque

from safelaunch_agent.head.coordinator import Coordinator
from safelaunch_agent.head.terms import JobTerms
from safelaunch_agent.model import events
from safelaunch_agent.model import instructions as do
from safelaunch_agent.model.checkpoints import CheckpointsSeen
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.model.messages import NodeInfo
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.node.node import Node
from safelaunch_agent.recovery.policy import Policy

TICK = 0.25
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class SimulatedNode:
    """Its ranks die of any signal unless they are `stubborn`, and do nothing else by themselves."""

    def __init__(self, job, info):
        self.job, self.info = job, info
        head = None if not job.nodes else job.nodes[0].info.host
        self.machine = Node(info, head, job.timeouts, STOP_SIGNALS, job.now)
        self.alive, self.stubborn = set(), set()
        self.writing = {}  # files, by rank. The test answers any later look itself.
        self.has_handler = False
        self.placements, self.done = [], []
        self.verdict, self.statuses_sent = None, 0
        self.connected = self.running = True
        self.sweeps_at_once = self.closes_store = True

    def handle(self, event):
        self.job.queue.append((self, event))
        self.job.settle()

    def say(self, report, local_rank=0):
        self.handle(events.RankSaid(local_rank, report))

    def exit(self, returncode=0, local_rank=0):
        self.alive.discard(local_rank)
        self.handle(events.RankExited(local_rank, returncode))

    def was_told(self, kind):
        return [each for each in self.done if isinstance(each, kind)]

    def perform(self, instruction):
        job = self.job
        self.done.append(instruction)
        match instruction:
            case do.SendStatus(status):
                self.done.pop()
                self.statuses_sent += 1
                if self.connected:
                    job.queue.append((job, status))
            case do.StartRanks(placement):
                assert not self.alive, "two attempts overlap"
                self.alive = set(range(self.info.ranks))
                self.placements.append(placement)
            case do.SignalRank(rank, number, only_if_caught=False):
                if rank in self.alive and (rank not in self.stubborn or number == signal.SIGKILL):
                    self.alive.remove(rank)
                    job.queue.append((self, events.RankExited(rank, -number)))
            case do.LookForSave(rank, again=False):
                seen = events.SaveSeen(rank, self.writing.get(rank, ()), (), self.has_handler)
                job.queue.append((self, seen))
            case do.OpenStore():
                assert not job.store_open
                job.store_open = True
            case do.CloseStore() if self.closes_store:
                reachable = [node for node in job.nodes if node.connected and node.running]
                assert not any(node.alive for node in reachable), "the store closes under a rank"
                job.store_open = False
                job.queue.append((self, events.StoreExited("was closed")))
            case do.KillStore():
                job.queue.append((self, events.StoreExited("was killed")))
            case do.Sweep() if self.sweeps_at_once:
                job.queue.append((self, events.Swept()))
            case do.Say():
                job.notices.append(str(instruction))
            case do.Exit(verdict):
                assert not self.alive, "the agent leaves before its ranks"
                self.verdict, self.running = verdict, False


class SimulatedJob:
    def __init__(
        self,
        size=2,
        most=None,
        ranks=1,
        present=None,
        max_restarts=0,
        check=Check.NONE,
        agents=None,
        writes_report=False,
        is_open=False,
        policy=None,
        **timeouts,
    ):
        self.now, self.timeouts = 0.0, Timeouts(**timeouts)
        self.size, self.most, self.ranks = size, most or size, ranks
        self.nodes, self.notices, self.queue = [], [], deque()
        self.checkpoints = CheckpointsSeen()
        self.store_open, self.running, self.verdict = False, True, None
        terms = JobTerms(
            *("head", "job", "node0", Policy(size, self.most, max_restarts, check, **policy or {})),
            *(self.timeouts, STOP_SIGNALS, "run", "node0:29400"),
            beside="node0",
            agents=agents,
            writes_report=writes_report,
            is_open=is_open,
        )
        self.machine = Coordinator(terms, self.now)
        for _ in range(size if present is None else present):
            self.join()

    def _info(self, host, **fields):
        shape = {"min_nodes": self.size, "max_nodes": self.most, "ranks": self.ranks}
        shape["store_port"] = 5000 * (host == "node0")
        return NodeInfo(host, host=host, sort_key=host, **{"job_id": "job"} | shape | fields)

    def join(self, host=None, **fields):
        node = SimulatedNode(self, self._info(host or f"node{len(self.nodes)}", **fields))
        self.nodes.append(node)
        node.handle(events.Tick())
        return node

    def handle(self, event):
        self.queue.append((self, event))
        self.settle()

    def wait(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            self.queue.extend((each, events.Tick()) for each in (*self.nodes, self))
            self.settle()

    def settle(self):
        while self.queue:
            target, event = self.queue.popleft()
            if target.running:
                for instruction in target.machine.handle(
                    event if target is self else [event], self.now
                ):
                    target.perform(instruction)
            if not self.queue and self.running and self.machine.has_news:
                self.queue.append((self, events.Tick()))

    def perform(self, instruction):
        match instruction:
            case do.SendDirective(node_id, directive):
                reachable = (node for node in self.nodes if node.connected)
                self.queue.extend(
                    (node, directive) for node in reachable if node.info.id == node_id
                )
            case do.LookForCheckpoints():
                self.queue.append((self, self.checkpoints))
            case do.Say():
                self.notices.append(str(instruction))
            case do.Exit(verdict):
                self.verdict, self.running = verdict, False

    @property
    def exit_codes(self):
        return [node.verdict and node.verdict.exit_code for node in self.nodes]

    @property
    def root_cause(self):
        (cause,) = {str(node.verdict.root_cause) for node in self.nodes}
        return cause
