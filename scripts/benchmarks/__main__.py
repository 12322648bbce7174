"""Prints medians, spreads and ratios as a Markdown table."""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import jobs, scale


@dataclass
class Benchmark:
    title: str
    unit: str
    measure: Callable[[str], float]  # given the launcher's name
    ratio: float | None = None  # the target, unless it is `most`
    most: float | None = None
    runs: int | None = None  # for those that take long


BENCHMARKS = {
    "launch": Benchmark("Launch to exit, 2 ranks", "s", partial(jobs.launch, ranks=2), 0.75),
    "launch8": Benchmark(
        "Launch to exit, 8 ranks, preloaded", "s", partial(jobs.launch, ranks=8, preload=True), 0.5
    ),
    "restart-preloaded": Benchmark(
        "Death to next collective, preloaded", "s", partial(jobs.restart, preload=True), 0.15
    ),
    "restart": Benchmark("Death to next collective", "s", jobs.restart, 1.0),
    "exit": Benchmark("Last rank's exit to last agent's exit", "s", jobs.wind_down, 0.2),
    "help": Benchmark("`--help`", "s", jobs.show_help, 0.15),
    "memory": Benchmark("Memory, other node", "MB", partial(jobs.memory, node=1), most=60, runs=1),
    "memory-head": Benchmark("Memory, head", "MB", partial(jobs.memory, node=0), runs=1),
    "step": Benchmark("DDP step", "ms", jobs.step_time, 1.01),
    "cpu": Benchmark("Agent's CPU, 8 ranks", "%", jobs.agent_cpu, most=0.5, runs=1),
    "nodes256": Benchmark(
        "Rendezvous and ending, 256 nodes", "s", scale.meet_and_part, 0.1, runs=1
    ),
}


def summarise(values: list[float], unit: str) -> str:
    spread = f" ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else ""
    return f"{statistics.median(values):.3g} {unit}{spread}"


def compare(benchmark: Benchmark, runs: int) -> str:
    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(min(runs, benchmark.runs or runs)):
        ours.append(benchmark.measure("safelaunch"))
        theirs.append(benchmark.measure("torchrun"))
    ratio, target = statistics.median(ours) / statistics.median(theirs), ""
    if benchmark.ratio:
        target = f"{benchmark.ratio} x: {'met' if ratio <= benchmark.ratio else 'MISSED'}"
    elif benchmark.most:
        met = statistics.median(ours) <= benchmark.most
        target = f"{benchmark.most} {benchmark.unit}: {'met' if met else 'MISSED'}"
    cells = summarise(ours, benchmark.unit), summarise(theirs, benchmark.unit)
    return f"| {benchmark.title} | {' | '.join(cells)} | {ratio:.3f} | {target} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*BENCHMARKS, "scale"]))
    args = parser.parse_args()
    if unknown := set(args.names) - {*BENCHMARKS, "scale"}:
        parser.error(f"there is no benchmark {unknown.pop()}")
    print("| Work | safelaunch | torchrun | Ratio | Target |\n|---|---|---|---|---|")
    for name, benchmark in BENCHMARKS.items():
        if name in args.names or not args.names:
            print(compare(benchmark, args.runs), flush=True)
    if "scale" in args.names or not args.names:
        print("\n| Nodes of 8 ranks | Joined | Head's CPU between | Ended |\n|---|---|---|---|")
        for nodes in (256, 1024, 4096):
            joined, cpu, ended = scale.simulate(nodes, steady_for=20)
            print(f"| {nodes} | {joined:.2f} s | {cpu:.1f} % | {ended:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
