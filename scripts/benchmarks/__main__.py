"""Prints medians, spreads and ratios as a Markdown table."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from benchmarks import jobs, recovery, scale, steps

LAUNCHERS = "safelaunch", "torchrun"


@dataclass
class Benchmark:
    title: str
    unit: str
    measure: Callable[[str], float] | None  # given the launcher's name
    ratio: float | None = None  # the target, unless it is `most`
    most: float | None = None
    runs: int | None = None  # for those that take long
    measure_both: Callable[[], tuple[float, float]] | None = None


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
    "step": Benchmark("DDP step", "ms", None, 1.01, measure_both=steps.milliseconds),
    "cpu": Benchmark("Agent's CPU, 8 ranks", "%", jobs.agent_cpu, most=0.5, runs=1),
    "nodes32": Benchmark(
        "Rendezvous and ending, 32 nodes", "s", partial(scale.meet_and_part, nodes=32), runs=3
    ),
    "nodes256": Benchmark(
        "Rendezvous and ending, 256 nodes",
        "s",
        partial(scale.meet_and_part, nodes=256),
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
TABLES = ("reactions", "scale")
NEEDS_ROOT = "recovery"  # so it runs only if it is named


def summarise(values: Sequence[float], unit: str) -> str:
    spread = f" ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else ""
    bound = "over " * any(isinstance(each, scale.AtLeast) for each in values)
    return f"{bound}{statistics.median(values):.3g} {unit}{spread}"


def compare(benchmark: Benchmark, runs: int) -> str:
    measure_both = benchmark.measure_both or (lambda: tuple(map(benchmark.measure, LAUNCHERS)))
    pairs = [measure_both() for _ in range(min(runs, benchmark.runs or runs))]
    ours, theirs = zip(*pairs, strict=True)
    ratio, target = statistics.median(ours) / statistics.median(theirs), ""
    if benchmark.ratio:
        target = f"{benchmark.ratio} x: {'met' if ratio <= benchmark.ratio else 'MISSED'}"
    elif benchmark.most:
        met = statistics.median(ours) <= benchmark.most
        target = f"{benchmark.most} {benchmark.unit}: {'met' if met else 'MISSED'}"
    cells = summarise(ours, benchmark.unit), summarise(theirs, benchmark.unit)
    bound = "under " * any(isinstance(each, scale.AtLeast) for each in theirs)
    return f"| {benchmark.title} | {' | '.join(cells)} | {bound}{ratio:.3f} | {target} |"


def print_reactions(runs: int) -> None:
    print("\n| Fault | Until both nodes have exited | Target |\n|---|---|---|")
    for title, (measure, most) in REACTIONS.items():
        times = [measure() for _ in range(runs)]
        verdict = "met" if max(times) <= most else "MISSED"
        print(f"| {title} | {summarise(times, 's')} | {most} s: {verdict} |", flush=True)


def print_scale(runs: int) -> None:
    print("\n| Nodes of 8 ranks | Joined | Head's CPU between | Ended |\n|---|---|---|---|")
    for nodes in (256, 1024, 4096):
        samples = zip(*(scale.simulate(nodes, steady_for=15) for _ in range(runs)), strict=True)
        cells = map(summarise, samples, ("s", "%", "s"))
        print(f"| {nodes} | {' | '.join(cells)} |", flush=True)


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


def main() -> None:
    known = [*BENCHMARKS, *TABLES, NEEDS_ROOT]
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    args = parser.parse_args()
    names = args.names or known[:-1]
    if unknown := set(names) - set(known):
        parser.error(f"there is no benchmark {unknown.pop()}")
    if compared := [each for name, each in BENCHMARKS.items() if name in names]:
        print("| Work | safelaunch | torchrun | Ratio | Target |\n|---|---|---|---|---|")
        for benchmark in compared:
            print(compare(benchmark, args.runs), flush=True)
    if "reactions" in names:
        print_reactions(args.runs)
    if "scale" in names:
        print_scale(min(args.runs, 3))
    if NEEDS_ROOT in names:
        print_recovery(args.runs)


if __name__ == "__main__":
    main()
