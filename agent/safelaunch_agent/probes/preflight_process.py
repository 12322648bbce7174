"""What the ranks run for `--preflight` and `--check`: compare the nodes, then one all_reduce."""

import contextlib
import datetime
import hashlib
import os
import platform
import resource
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import psutil
from msgspec.structs import replace

from safelaunch_agent.diagnosis.failures.fitness import Facts, find_problems
from safelaunch_agent.model.timeouts import TIME_TO_ANSWER
from safelaunch_agent.probes import torch_queries

TIMEOUT = datetime.timedelta(seconds=120)
PROBLEMS_SHOWN = 20


def main() -> None:
    import torch
    import torch.distributed as dist

    env, gpus = os.environ, torch_queries.count_here(torch.cuda)
    rank, size, node = int(env["RANK"]), int(env["WORLD_SIZE"]), int(env["GROUP_RANK"])
    store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=TIMEOUT)
    speaks_for_node = store.add(f"preflight/speaker/{node}", 1) == 1
    family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
    with socket.socket(family) as listener:
        if speaks_for_node:
            facts = _gather(sys.argv[1], torch.__version__, gpus, int(sys.argv[2]))
            store.set(
                f"preflight/{node}", msgspec.json.encode((facts, _own_address(), _listen(listener)))
            )
        if rank == 0:
            store.set("preflight/problems", msgspec.json.encode(_compare(store)))
        problems = msgspec.json.decode(store.get("preflight/problems"), type=list[tuple[int, str]])
    if problems:  # the first faulty node fails, so that the root cause names it
        sys.exit(
            f"preflight: {problems[0][1]}" if speaks_for_node and problems[0][0] == node else 0
        )

    device = torch.device(f"cuda:{env['LOCAL_RANK']}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus else "gloo", timeout=TIMEOUT)
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    if total.item() != size:
        sys.exit(f"preflight: all_reduce gave {total.item()} and not {size}; check the devices")
    if rank == 0:
        shape = f"{size} rank(s) on {env['GROUP_WORLD_SIZE']} node(s)"
        _say(f"preflight passed: {shape}, torch {torch.__version__}, {dist.get_backend()}")


def _gather(script: str, torch_version: str, gpus: int, ranks: int) -> Facts:
    digest, shm_free = None, 0
    with contextlib.suppress(OSError):
        file = Path(script, "__main__.py") if os.path.isdir(script) else Path(script)
        digest = hashlib.sha256(file.read_bytes()).hexdigest() if script else None
    with contextlib.suppress(OSError):
        shm_free = shutil.disk_usage("/dev/shm").free
    versions = {
        "Python": platform.python_version(),
        "torch": str(torch_version),
        "safelaunch": metadata.version("safelaunch"),
    }
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return Facts(socket.gethostname(), versions, script, digest, gpus, ranks, shm_free, descriptors)


def _own_address() -> str:
    """As gloo would advertise it."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    entries = psutil.net_if_addrs().get(interface, ())
    addresses = [
        each.address for each in entries if each.family in (socket.AF_INET, socket.AF_INET6)
    ]
    with contextlib.suppress(OSError):
        addresses = addresses or [str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])]
    return next(iter(addresses), "127.0.0.1")


def _listen(listener: socket.socket) -> int:
    if listener.family == socket.AF_INET6:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    listener.listen()
    return int(listener.getsockname()[1])


def _compare(store: Any) -> list[tuple[int, str]]:
    def visit(published: bytes) -> Facts:
        facts, address, port = msgspec.json.decode(published, type=tuple[Facts, str, int])
        try:
            socket.create_connection((address, port), TIME_TO_ANSWER).close()
        except OSError as error:
            return replace(facts, unreachable=f"at {address}, which it advertises ({error})")
        return facts

    keys = (f"preflight/{node}" for node in range(int(os.environ["GROUP_WORLD_SIZE"])))
    with ThreadPoolExecutor(32) as pool:
        nodes = list(pool.map(visit, map(store.get, keys)))
    problems = find_problems(nodes)[:PROBLEMS_SHOWN]
    for index, problem in problems:
        _say(f"preflight: {nodes[index].host} {problem}")
    return problems


def _say(text: str) -> None:
    print(f"safelaunch: {text}", file=sys.stderr)
