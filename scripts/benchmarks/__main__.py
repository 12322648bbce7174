"""Prints medians, spreads and ratios as a Markdown table."""

import argparse
import statistics
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import jobs, recovery, rendezvous, scale_tables, start_up, steps

LAUNCHERS = "safelaunch", "torchrun"


@dataclass
class Benchmark:
    title: str
    unit: str
    measure: Callable[[str], float]  # given the launcher's name
    ratio: float | None = None  # the target, unless it is `most`
    most: float | None = None
    runs: int = 5


BENCHMARKS = {
    "launch": Benchmark(
        "Launch to exit, 2 ranks", "s", partial(jobs.launch, ranks=2), 0.7, runs=15
    ),
    "launch8": Benchmark(
        "Launch to exit, 8 ranks, preloaded", "s", partial(jobs.launch, ranks=8, preload=True), 0.5
    ),
    "slow-files": Benchmark(
        "8 ranks on slow files", "s", start_up.launch_on_slow_files, 0.9, runs=3
    ),
    "slow-files-preloaded": Benchmark(
        "8 ranks on slow files, preloaded",
        "s",
        partial(start_up.launch_on_slow_files, preload=True),
        0.25,
        runs=3,
    ),
    "restart-preloaded": Benchmark(
        "Death to next collective, preloaded", "s", partial(jobs.restart, preload=True), 0.15
    ),
    "restart": Benchmark("Death to next collective", "s", jobs.restart, 1.0),
    "exit": Benchmark("Last rank's exit to last agent's exit", "s", jobs.wind_down, 0.2),
    "help": Benchmark("`--help`", "s", jobs.show_help, 0.15),
    "memory": Benchmark("Memory, other node", "MB", partial(jobs.memory, node=1), most=60, runs=1),
    "memory-head": Benchmark("Memory, head", "MB", partial(jobs.memory, node=0), runs=1),
    "cpu": Benchmark("Agent's CPU, 8 ranks", "%", jobs.agent_cpu, most=0.5, runs=1),
    "nodes32": Benchmark(
        "Rendezvous and ending, 32 nodes", "s", partial(rendezvous.meet_and_part, nodes=32), runs=3
    ),
    "nodes256": Benchmark(
        "Rendezvous and ending, 256 nodes",
        "s",
        partial(rendezvous.meet_and_part, nodes=256),
        0.1,
        runs=1,
    ),
}


REACTIONS = {
    "A rank fails": (partial(jobs.reaction, "fail"), 2),
    "A rank finishes while its peer wants a collective": (partial(jobs.reaction, "finish"), 5),
    "A rank stalls, `--hang-timeout 10`": (
        partial(jobs.reaction, "stall", "--hang-timeout=10"),
        13,
    ),
}


def summarise(values: Sequence[float], unit: str) -> str:
    spread = f" ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else ""
    bound = "over " * any(isinstance(each, rendezvous.AtLeast) for each in values)
    return f"{bound}{statistics.median(values):.3g} {unit}{spread}"


def compare(benchmark: Benchmark, runs: int | None) -> str:
    pairs = [tuple(map(benchmark.measure, LAUNCHERS)) for _ in range(runs or benchmark.runs)]
    ours, theirs = zip(*pairs, strict=True)
    ratio, target = statistics.median(own / other for own, other in pairs), ""
    if benchmark.ratio:
        target = f"{benchmark.ratio} x: {'met' if ratio <= benchmark.ratio else 'MISSED'}"
    elif benchmark.most:
        met = statistics.median(ours) <= benchmark.most
        target = f"{benchmark.most} {benchmark.unit}: {'met' if met else 'MISSED'}"
    cells = summarise(ours, benchmark.unit), summarise(theirs, benchmark.unit)
    bound = "under " * any(isinstance(each, rendezvous.AtLeast) for each in theirs)
    return f"| {benchmark.title} | {' | '.join(cells)} | {bound}{ratio:.3f} | {target} |"


def print_reactions(runs: int) -> None:
    print("\n| Fault | Until both nodes have exited | Target |\n|---|---|---|")
    for title, (measure, most) in REACTIONS.items():
        times = [measure() for _ in range(runs)]
        verdict = "met" if max(times) <= most else "MISSED"
        print(f"| {title} | {summarise(times, 's')} | {most} s: {verdict} |", flush=True)


def print_steps(_: int) -> None:
    print(
        "\n| Backend | Step | Ratio | Our CPU | Longest pause | Target |"
        + "\n|---"
        + "|---" * 5
        + "|"
    )
    print(steps.describe("gloo", ranks=1), steps.describe("gloo"), sep="\n", flush=True)
    minigpu = Path(__file__).parent.parent / "minigpu"
    subprocess.run([minigpu, "run", "python", "-m", "benchmarks.steps", "nccl"], check=True)


def print_rank(_: int) -> None:
    cpu, memory = start_up.added_to_rank()
    print("\n| Added to a rank | Result | Target |\n|---|---|---|")
    print(f"| CPU time | {cpu:.0f} ms | 50 ms: {'met' if cpu <= 50 else 'MISSED'} |")
    print(f"| Memory | {memory:.1f} MB | 9 MB: {'met' if memory <= 9 else 'MISSED'} |")
    print(f"| Files opened | {start_up.files_added('')} | |")
    print(
        f"| Of them, not by `import torch` | {start_up.files_added('import torch')} | |", flush=True
    )


def print_recovery(runs: int) -> None:
    print("\n| Under --recover | Result | Target |\n|---|---|---|")
    for rank, title, most in ((1, "A node's agent", 5), (0, "The agent with the store", 15)):
        times = [recovery.swap(rank) for _ in range(runs)]
        verdict = f"{most} s: {'met' if max(times) <= most else 'MISSED'}"
        print(f"| {title} dies | {summarise(times, 's')} | {verdict} |", flush=True)
    with ThreadPoolExecutor() as pool:  # the steps mostly sleep, so the two can share the machine
        ours, theirs = pool.map(recovery.share_of_kept_steps, LAUNCHERS)
    verdict = f"90%: {'met' if ours >= 90 else 'MISSED'}"
    print(f"| Time in steps that are kept | {ours:.1f}%; torchrun {theirs:.1f}% | {verdict} |")


TABLES = {
    "step": print_steps,
    "rank": print_rank,
    "reactions": print_reactions,
    "store": lambda _: scale_tables.run_in_own_network("store"),
    "scale": lambda _: scale_tables.run_in_own_network("growth"),
    "scale-rounds": lambda _: scale_tables.run_in_own_network("rounds"),
    "scale-troubles": lambda _: scale_tables.run_in_own_network("troubles"),
    "recovery": print_recovery,  # it needs root, so it runs only if it is named
}


def main() -> None:
    known = [*BENCHMARKS, *TABLES]
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--runs", type=int, help="in place of each benchmark's own number")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    args = parser.parse_args()
    names = args.names or known[:-1]
    if unknown := set(names) - set(known):
        parser.error(f"there is no benchmark {unknown.pop()}")
    if compared := [each for name, each in BENCHMARKS.items() if name in names]:
        print("| Work | safelaunch | torchrun | Ratio | Target |\n|---|---|---|---|---|")
        for benchmark in compared:
            print(compare(benchmark, args.runs), flush=True)
    for name, print_table in TABLES.items():
        if name in names:
            print_table(args.runs or 5)


if __name__ == "__main__":
    main()
