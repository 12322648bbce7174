"""Jobs of thousands of nodes. The head is a real `safelaunch`, and the others are simulated."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
import psutil
import zmq

from benchmarks import simulated_nodes
from benchmarks.jobs import cpu_seconds, free_port
from benchmarks.processes import GIVE_UP_AFTER, ask, started
from benchmarks.simulated_nodes import HOST, SECRET, TIMEOUTS
from benchmarks.simulated_ranks import RANKS, STEP
from safelaunch_agent.model.ctl_messages import SOCKET_NAME, CtlRequest, Verb
from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.net import named_port

COHORT = 64
NODES_PER_PROCESS = 4096  # each takes four descriptors
HEADS_RANK = """
import safelaunch, select
while not select.select([0], [], [], 0.2)[0]:
    safelaunch.heartbeat()
"""
SAFELAUNCH = str(Path(sys.executable).with_name("safelaunch"))


@dataclass
class Cost:
    seconds: float = 0.0
    heads_cpu: float = 0.0  # in seconds
    longest_silence: float = 0.0  # of the head's event loop


class LargeJob:
    def __init__(self, nodes: int, port: int, folder: Path, children: list[Connection]) -> None:
        self.nodes, self.culprit = nodes, 1 + RANKS * (nodes // 2 - 1) + 5
        self._children, self._report = children, folder / "report.json"
        self.lines: list[tuple[float, str]] = []  # the head's, each with its time
        self.process = subprocess.Popen(
            [
                *(SAFELAUNCH, f"--nnodes={nodes}", f"--rdzv-endpoint={HOST}:{port}"),
                *("--rdzv-backend=c10d", f"--hang-timeout={TIMEOUTS.hang}"),
                *(f"--report={self._report}", "--no-python", sys.executable, "-c", HEADS_RANK),
            ],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"SAFELAUNCH_SECRET": SECRET, "TMPDIR": str(folder)},
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self._head = psutil.Process(self.process.pid)
        while not any(each.laddr.port == port for each in self._head.net_connections("tcp")):
            time.sleep(0.01)
        (self._socket,) = folder.glob(f"*/{SOCKET_NAME}")
        self._job_id = asyncio.run(named_port.fetch_greeting(HOST, port)).head_id
        self.joined = Cost()

    def join(self) -> None:
        self.joined = self._measure(lambda: ask(self._children, "join"))

    def train(self, seconds: float) -> Cost:
        return self._measure(lambda: time.sleep(seconds), pause=1.0)

    def ctl(self, command: str) -> Cost:
        def run() -> None:
            shown = subprocess.check_output([f"{SAFELAUNCH}-ctl", command, self._job_id], text=True)
            assert re.search(rf"ranks [01]-{RANKS * (self.nodes - 1)}\b", shown), shown

        return self._measure(run)

    def finish(self) -> Cost:
        self.process.stdin.close()
        return self._end("finish", None)

    def terminate(self) -> Cost:
        self.process.terminate()
        return self._end("terminate", Cause.SIGNAL)

    def stall(self) -> float:
        """Returns when --hang-timeout will be over."""
        step = int(time.monotonic() / STEP) + 1
        time.sleep(step * STEP - time.monotonic())
        ask(self._children, "stall", step, self.culprit)
        return step * STEP + TIMEOUTS.hang

    def wait_for_verdict(self) -> Cost:
        return self._end("wait", Cause.HANG)

    def _end(self, verb: str, expected: Cause | None) -> Cost:
        def end() -> None:
            for verdict in (each for own in ask(self._children, verb) for each in own):
                assert (verdict.root_cause and verdict.root_cause.cause) is expected, verdict
            self._reader.join(GIVE_UP_AFTER)

        cost = self._measure(end)
        (attempt,) = json.loads(self._report.read_bytes())["attempts"]
        seen = sum(each["returncode"] is not None for each in attempt["ranks"])
        assert seen == 1 + RANKS * (self.nodes - 1), "a node was taken for lost"
        return cost

    def _measure(self, work: Callable[[], object], pause: float = 0.05) -> Cost:
        cost, done = Cost(), threading.Event()
        pinger = threading.Thread(target=self._ping, args=(cost, done, pause))
        began, before = time.monotonic(), cpu_seconds([self._head])
        pinger.start()
        try:
            work()
            cost.seconds = time.monotonic() - began
            cost.heads_cpu = cpu_seconds([self._head]) - before  # a zombie's can still be read
        finally:
            done.set()
            pinger.join()
        return cost

    def _ping(self, cost: Cost, done: threading.Event, pause: float) -> None:
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.linger = 0
            socket.connect(f"ipc://{self._socket}")
            while not done.wait(pause):
                socket.send(msgspec.msgpack.encode(CtlRequest("ping", Verb.IDENTIFY)))
                asked = time.monotonic()
                while not (answered := socket.poll(50)) and not done.is_set():
                    pass
                # The last one of a job is never answered, and counts until the head has exited.
                cost.longest_silence = max(cost.longest_silence, time.monotonic() - asked)
                if answered:
                    socket.recv()

    def _read(self) -> None:
        for line in self.process.stderr:
            self.lines.append((time.monotonic(), line.rstrip()))


@contextlib.contextmanager
def large_job(nodes: int, cohort: int = COHORT) -> Iterator[LargeJob]:
    """Node `nodes // 2`, which has the culprit of a hang, is a cohort by itself."""
    starts = sorted({*range(1, nodes, cohort), nodes // 2, nodes // 2 + 1})
    blocks = list(map(range, starts, [*starts[1:], nodes]))
    count, port = max(2, -(-nodes // NODES_PER_PROCESS)), free_port()
    shares = [(blocks[index::count], nodes, port) for index in range(count)]
    with tempfile.TemporaryDirectory() as folder, started(simulated_nodes.host, shares) as children:
        job = LargeJob(nodes, port, Path(folder), children)
        with job.process:
            try:
                job.join()
                yield job
            except BaseException:
                print(*(line for _, line in job.lines), sep="\n", file=sys.stderr)
                job.process.kill()
                raise
