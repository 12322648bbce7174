"""Runs large jobs to each kind of end, and prints what they cost."""

import resource
import subprocess
import sys
from pathlib import Path

from benchmarks import store
from benchmarks.scale import Cost, large_job
from benchmarks.simulated_nodes import ROUND

SIZES = (256, 1024, 4096, 16384)


def print_growth() -> None:
    print("\n| Nodes | Joined | Head's CPU between | Ended | `status` | `stacks` | Head busy |")
    print("|---" * 7 + "|")
    for nodes in SIZES:
        with large_job(nodes) as job:
            job.train(5)
            steady = job.train(ROUND)
            looks = job.ctl("status"), job.ctl("stacks")
            ended = job.finish()
        silence = max(each.longest_silence for each in (steady, *looks, ended))
        cells = (
            _with_cpu(job.joined),
            f"{steady.heads_cpu / steady.seconds:.1%}",
            *map(_with_cpu, (ended, *looks)),
            f"{silence:.2f} s",
        )
        print(f"| {nodes:,} | {' | '.join(cells)} |", flush=True)


def print_rounds(nodes: int = 4096) -> None:
    """The summaries come at the end of each round."""
    print(f"\n| The head's CPU at {nodes:,} nodes, with | Share of a core |\n|---|---|")
    with large_job(nodes) as job:
        job.train(5)
        for title, seconds in [("no", ROUND - 15), ("full", ROUND), ("rough", ROUND)]:
            cost = job.train(seconds)
            print(f"| {title} summaries | {cost.heads_cpu / cost.seconds:.2%} |", flush=True)
        job.finish()


def print_troubles(nodes: int = SIZES[-1]) -> None:
    with large_job(nodes) as job:
        job.train(3)
        ended = job.terminate()
    print(f"\nAfter SIGTERM no node of {nodes:,} is taken for lost: {_with_cpu(ended)}", flush=True)
    with large_job(nodes) as job:
        job.train(3)
        limit = job.stall()
        ended = job.wait_for_verdict()
    assert any(f"rank {job.culprit} on" in line for _, line in job.lines), "it is not named"
    print(f"A hang, with the head busy for at most {ended.longest_silence:.1f} s at a time.")
    largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"The largest process took {largest / 1e6:.1f} GB.")
    print("The head's log, with the seconds since --hang-timeout was over:")
    for moment, line in job.lines:
        print(f"{moment - limit:6.1f} {line}")


def print_store() -> None:
    print("\n| Clients | Met | After a restart | Served at the end | Refused or reset |")
    print("|---" * 5 + "|\n" + store.describe(), flush=True)


TABLES = {
    "store": print_store,
    "growth": print_growth,
    "rounds": print_rounds,
    "troubles": print_troubles,
}


def _with_cpu(cost: Cost) -> str:
    return f"{cost.seconds:.1f} s ({cost.heads_cpu:.2g})"


def run_in_own_network(name: str) -> None:
    """All nodes share one address, whose usual range of ports is too small for them."""
    command = sys.executable, "-m", "benchmarks.scale_tables", name
    subprocess.run(["unshare", "--map-root-user", "--net", *command], check=True)


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("1024 65535")
    Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")
    TABLES[sys.argv[1]]()
