"""What the ranks run for `--preflight` and `--check`: compare the nodes, then try the network."""

import contextlib
import datetime
import io
import itertools
import os
import platform
import resource
import secrets
import shutil
import socket
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from safelaunch_agent.diagnosis.set_up import bandwidth, wording
from safelaunch_agent.diagnosis.set_up.judgement import Case, fold, judge
from safelaunch_agent.model.set_up import (
    CHECKPOINT_WITNESSES,
    GLOO_INTERFACE,
    CheckedFacts,
    Flaw,
    FlawKind,
    NodeFacts,
)
from safelaunch_agent.model.timeouts import TIME_TO_ANSWER
from safelaunch_agent.probes import fabric, node_facts, pair_bandwidth, torch_queries

T = TypeVar("T")

TIMEOUT = datetime.timedelta(seconds=120)
FLAWS_SHOWN = 20


class Preflight:
    """One rank's part. One rank of each node speaks for it, and rank 0 decides for all."""

    def __init__(self, store: Any) -> None:
        env = os.environ
        self._store = store
        self.rank, self.size = int(env["RANK"]), int(env["WORLD_SIZE"])
        self._node, self.nodes = int(env["GROUP_RANK"]), int(env["GROUP_WORLD_SIZE"])
        self._speaks = store.add(f"speaker/{self._node}", 1) == 1
        self._facts: list[NodeFacts] = []  # on rank 0

    def compare_nodes(self, own: NodeFacts, checked: CheckedFacts) -> None:
        family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
        with socket.socket(family) as listener:
            if self._speaks:
                if checked.checkpoint_dir:
                    checked = self._try_checkpoint_dir(checked)
                self._tell(f"facts/{self._node}", (own, checked, _own_address(), _listen(listener)))
            if self.rank == 0:
                with ThreadPoolExecutor(32) as pool:
                    told = (self._store.get(f"facts/{each}") for each in range(self.nodes))
                    visited = list(pool.map(_visit, told))
                self._facts = [facts for facts, _ in visited]
                self._tell("flaws", judge(self._facts, [each for _, each in visited]))
            self._end_on(self._hear("flaws", list[Flaw]))

    def measure_links(self, device: Any) -> str:
        """The result in words, on rank 0. Nodes on one machine have no link to measure."""
        rounds: list[dict[bandwidth.Pair, float]] = []
        is_spread = len({each.network for each in self._facts}) > 1
        for number in itertools.count():
            if self.rank == 0:
                pairs = bandwidth.next_pairs(self.nodes, rounds) if is_spread else []
                self._tell(f"pairs/{number}", (pairs, [each.ranks for each in self._facts]))
            pairs, ranks = self._hear(f"pairs/{number}", tuple[list[bandwidth.Pair], list[int]])
            if not pairs:
                break
            if pair := next((each for each in pairs if self._node in each), None):
                self._measure(f"round/{number}/{pair}", pair, ranks, device)
            if self.rank == 0:
                rounds.append({each: self._hear(f"round/{number}/{each}", float) for each in pairs})
        median = ""
        if self.rank == 0:
            best = bandwidth.best_figures(self.nodes, rounds)
            median = _rate(bandwidth.median_of(self.nodes, rounds)) if rounds else ""
            # A node with fewer ranks has fewer adapters at work, so its figure is no fault.
            are_alike = len({each.ranks for each in self._facts}) == 1
            slow = bandwidth.find_slow(self.nodes, rounds) if rounds and are_alike else []
            cases = (Case(n, FlawKind.SLOW_NODE, "", _rate(best[n]), median) for n in slow)
            self._tell("slow", [flaw for each in cases for flaw in fold([each], self._facts)])
        self._end_on(self._hear("slow", list[Flaw]))
        return median

    def _measure(self, key: str, pair: bandwidth.Pair, ranks: Sequence[int], device: Any) -> None:
        members = [sum(ranks[:node]) + each for node in pair for each in range(ranks[node])]
        place = members.index(self.rank)
        figure = pair_bandwidth.measure(self._store, key, place, len(members), device, TIMEOUT)
        if place == 0:
            self._tell(key, figure)

    def _try_checkpoint_dir(self, checked: CheckedFacts) -> CheckedFacts:
        """Each node writes a file, and looks for the first nodes'. It makes no folder."""
        wanted = Path(checked.checkpoint_dir)
        folder = next(each for each in (wanted, *wanted.parents) if os.path.exists(each))
        token = self._store.compare_set("token", "", secrets.token_hex(8)).decode()
        files = [folder / f".safelaunch-check-{token}-{each}" for each in range(self.nodes)]
        self._meet("ready")  # so that the files last only a moment, even if a node never comes
        with _written(files[self._node]) as why_not:
            self._meet("written")
            seen = [
                n for n, each in enumerate(files[:CHECKPOINT_WITNESSES]) if os.path.exists(each)
            ]
            self._meet("seen")
        return replace(checked, unwritable=why_not, witnesses=tuple(seen))

    def _end_on(self, flaws: Sequence[Flaw]) -> None:
        """The first faulty node fails, so that the root cause names it."""
        if not (flaws := [each for each in flaws if each.fails_check]):
            return
        if self.rank == 0:
            for flaw in flaws[:FLAWS_SHOWN]:
                _say(f"preflight: {wording.in_full(flaw)}")
            self._tell("said", True)
        self._hear("said", bool)
        first = flaws[0]
        if self._speaks and first.nodes[0] == self._node:
            sys.stderr = io.StringIO()  # rank 0 has printed it, and the verdict will
            sys.exit(f"preflight: {wording.predicate_of(first)}; {wording.cure_for(first)}")
        sys.exit(0)

    def _meet(self, name: str) -> None:
        if self._store.add(f"{name}/count", 1) == self.nodes:
            self._tell(name, True)
        self._hear(name, bool)

    def _tell(self, key: str, value: object) -> None:
        self._store.set(key, msgspec.json.encode(value))

    def _hear(self, key: str, kind: type[T]) -> T:
        return msgspec.json.decode(self._store.get(key), type=kind)


def main() -> None:
    import torch
    import torch.distributed as dist

    env, gpus = os.environ, torch_queries.count_here(torch.cuda)
    script, sharers, checkpoint_dir = sys.argv[1:]
    store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=TIMEOUT)
    check = Preflight(dist.PrefixStore("preflight", store))
    check.compare_nodes(_facts(script, torch.__version__), _checked(gpus, sharers, checkpoint_dir))

    device = torch.device(f"cuda:{env['LOCAL_RANK']}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group(backend := "nccl" if gpus else "gloo", timeout=TIMEOUT)
    total = torch.zeros(1, device=device).copy_(torch.ones(1))  # a kernel, and a copy
    dist.all_reduce(total)
    if (got := total.item()) != check.size:
        sys.exit(f"preflight: all_reduce gave {got} and not {check.size}; check the devices")
    dist.destroy_process_group()
    median = check.measure_links(device)
    if check.rank == 0:
        shape = f"{check.size} rank(s) on {check.nodes} node(s)"
        rate = f"; the median node reaches {median} in an all_reduce" if median else ""
        _say(f"preflight passed: {shape}, torch {torch.__version__}, {backend}{rate}")


def _facts(script: str, torch_version: str) -> NodeFacts:
    """Only what can fail the check, as the ranks' own Python sees it. The head judges the rest."""
    versions = {
        "Python": platform.python_version(),
        "torch": str(torch_version),
        "safelaunch": metadata.version("safelaunch"),
    }
    return NodeFacts(
        socket.gethostname(),
        int(os.environ["LOCAL_WORLD_SIZE"]),
        node_facts.network(),
        script=script,
        script_digest=node_facts.digest_of(script) if script else None,
        versions=versions,
    )


def _checked(gpus: int, sharers: str, checkpoint_dir: str) -> CheckedFacts:
    shm_free = 0
    with contextlib.suppress(OSError):
        shm_free = shutil.disk_usage("/dev/shm").free
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return CheckedFacts(gpus, int(sharers), shm_free, descriptors, checkpoint_dir=checkpoint_dir)


@contextlib.contextmanager
def _written(file: Path) -> Iterator[str]:
    """Gives the reason, if it cannot be."""
    why_not = ""
    try:
        file.write_bytes(b"\n")
    except OSError as error:
        why_not = error.strerror or str(error)
    try:
        yield why_not
    finally:
        with contextlib.suppress(OSError):
            file.unlink()


def _own_address() -> str:
    """As gloo would advertise it."""
    name = os.environ.get(GLOO_INTERFACE, "").partition(",")[0]
    addresses = [each.addresses[0] for each in fabric.interfaces() if each.name == name]
    with contextlib.suppress(OSError):
        addresses = addresses or [str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])]
    return next(iter(addresses), "127.0.0.1")


def _listen(listener: socket.socket) -> int:
    if listener.family == socket.AF_INET6:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    listener.listen()
    return int(listener.getsockname()[1])


def _visit(told: bytes) -> tuple[NodeFacts, CheckedFacts]:
    kind = tuple[NodeFacts, CheckedFacts, str, int]
    facts, checked, address, port = msgspec.json.decode(told, type=kind)
    try:
        socket.create_connection((address, port), TIME_TO_ANSWER).close()
    except OSError as error:
        checked = replace(checked, unreachable=f"at {address}, which it advertises ({error})")
    return facts, checked


def _rate(bytes_per_second: float) -> str:
    """In the unit of nccl-tests."""
    if bytes_per_second >= 1e9:
        return f"{bytes_per_second / 1e9:.1f} GB/s"
    return f"{bytes_per_second / 1e6:.1f} MB/s"


def _say(text: str) -> None:
    print(f"safelaunch: {text}", file=sys.stderr)
