"""Real jobs, measured from outside. Each function takes the launcher's name."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

WORKER = str(Path(__file__).with_name("worker.py"))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(
    launcher: str, *arguments: object, exit_code: int = 0, **variables: str
) -> Iterator[subprocess.Popen]:
    command = [Path(sys.executable).with_name(launcher), *map(str, arguments)]
    with tempfile.TemporaryDirectory() as temp, tempfile.TemporaryFile() as errors:
        env = os.environ | {"TMPDIR": temp, "OMP_NUM_THREADS": "1"} | variables
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, env=env
        ) as process:
            try:
                yield process
                process.stdout.read()
            except BaseException:
                process.terminate()
                errors.seek(0)
                sys.stderr.write(errors.read().decode())
                raise
        errors.seek(0)
        if process.returncode != exit_code:
            raise RuntimeError(f"{command} failed:\n{errors.read().decode()}")


def words_after(process: subprocess.Popen, name: str) -> list[str]:
    return next(line.split()[1:] for line in process.stdout if line.startswith(name))


def hear(process: subprocess.Popen, name: str) -> float:
    return float(words_after(process, name)[0])


def one_node(launcher: str, ranks: int, preload: bool = False) -> list[str]:
    ours = ["--preload=torch"] if preload and launcher == "safelaunch" else []
    return [launcher, "--standalone", f"--nproc-per-node={ranks}", *ours]


@contextlib.contextmanager
def _two_nodes(
    launcher: str, *arguments: str, exit_code: int = 0
) -> Iterator[list[subprocess.Popen]]:
    common = launcher, "--nnodes=2", f"--master-port={free_port()}"
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                running(*common, f"--node-rank={n}", *arguments, exit_code=exit_code)
            )
            for n in (0, 1)
        ]


def _ranks_of(nodes: list[subprocess.Popen]) -> list[int]:
    return [int(hear(node, "pid")) for node in nodes]


def launchers_own(agent: subprocess.Popen, ranks: list[int]) -> list[psutil.Process]:
    process = psutil.Process(agent.pid)
    return [each for each in (process, *process.children(recursive=True)) if each.pid not in ranks]


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """By clock_getcpuclockid(3), which counts nanoseconds."""
    return sum(time.clock_gettime((~each.pid << 3) | 2) for each in processes)


def _time(*command: object, **variables: str) -> float:
    began = time.monotonic()
    with running(*command, **variables):
        pass
    return time.monotonic() - began


def launch(launcher: str, ranks: int, preload: bool = False, **variables: str) -> float:
    return _time(*one_node(launcher, ranks, preload), WORKER, "once", **variables)


def show_help(launcher: str) -> float:
    return _time(launcher, "--help")


def restart(launcher: str, preload: bool = False) -> float:
    reliable = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if launcher == "torchrun" else {}
    command = *one_node(launcher, 2, preload), "--max-restarts=1", WORKER, "restart"
    with running(*command, **reliable) as job:
        return -hear(job, "died") + hear(job, "recovered")


def wind_down(launcher: str) -> float:
    with _two_nodes(launcher, WORKER, "pause") as nodes:
        ends, waves = [], (_ranks_of(nodes), [each.pid for each in nodes])
        for handles in [list(map(os.pidfd_open, pids)) for pids in waves]:
            for handle in handles:
                select.select([handle], [], [])
                os.close(handle)
            ends.append(time.monotonic())
    return ends[1] - ends[0]


def memory(launcher: str, node: int) -> float:
    """Resident, so pages that our processes share are counted more than once."""
    with _two_nodes(launcher, WORKER, "pause") as nodes:
        own = launchers_own(nodes[node], _ranks_of(nodes))
        return sum(each.memory_info().rss for each in own) / 1e6


def reaction(fault: str, *options: str) -> float:
    """From one rank's fault to the exit of both nodes. torchrun would not end them all."""
    with _two_nodes("safelaunch", *options, WORKER, fault, exit_code=1) as nodes:
        began = hear(nodes[1], "began")
    return time.monotonic() - began


def agent_cpu(launcher: str) -> float:
    with running(*one_node(launcher, 8, preload=True), WORKER, "loop") as job:
        own = launchers_own(job, [int(hear(job, "pid")) for _ in range(8)])
        time.sleep(2)
        before = cpu_seconds(own)
        time.sleep(20)
        return 100 * (cpu_seconds(own) - before) / 20
