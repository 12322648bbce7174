"""What our watching adds to a DDP step, measured inside one job.

Two jobs differ by far more than is at stake. But all our beats and ticks come on strokes of the
clock, so one job's steps just after a stroke can be compared with those between two. The worker
notes the moments of the samples, and the steps after each are compared with those around it. Our
CPU time is counted as well, which would also show work at any other time.
"""

import array
import bisect
import math
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from benchmarks.jobs import cpu_seconds, launchers_own, one_node, running, words_after

WORKER = str(Path(__file__).with_name("step_worker.py"))
EARLY, SECONDS = 180, 300  # the rounds at the full rate of samples, and the time after them
STROKE, WINDOW = 0.5, 0.03
QUIET_WINDOWS = (-0.12, -0.09, -0.06, -0.03, 0.07, 0.1, 0.13, 0.16)  # their starts
AFTER_SAMPLE = 0.01


@dataclass
class StepCost:
    step: float  # in seconds
    ratio: float
    margin: float  # of its 95% confidence interval
    cpu_share: float  # of one core, by all our threads and processes on the node
    share_in_rank: float  # the part of it that our thread in one rank takes
    longest_pause: float  # the most CPU time that our thread in a rank took for one beat


def measure(backend: str, count: int) -> tuple[StepCost, StepCost]:
    """At the job's start, and later."""
    with tempfile.TemporaryDirectory() as folder:
        watching = ["--hang-timeout=600", f"--report={folder}/report.json"]
        if backend == "gloo":  # the simulated GPUs' Python lacks the optional package
            watching.append(f"--metrics-file={folder}/metrics.prom")
        script = WORKER, backend, EARLY + SECONDS + 3, folder
        with running(*one_node("safelaunch", count), *watching, *script) as job:
            ranks = [words_after(job, "thread") for _ in range(count)]
            own = launchers_own(job, [int(pid) for pid, _ in ranks])
            threads = [Path(f"/proc/{pid}/task/{tid}/schedstat") for pid, tid in ranks]
            first, readings = math.ceil(time.monotonic()) + 1, []
            for second in range(first, first + EARLY + SECONDS):
                time.sleep(max(second - 0.25 - time.monotonic(), 0))  # outside the windows
                in_ranks = [int(each.read_text().split()[0]) / 1e9 for each in threads]
                readings.append([cpu_seconds(own), *in_ranks])
        ends, samples = (
            array.array("d", Path(folder, each).read_bytes()) for each in ("ends", "samples")
        )
    later = EARLY + 10
    return (
        _cost(ends, samples, first, readings[:EARLY]),
        _cost(ends, samples, first + later, readings[later:]),
    )


def _cost(
    ends: array.array, samples: array.array, first: int, readings: list[list[float]]
) -> StepCost:
    """`readings` has CPU seconds for each second from `first`: outside the ranks, and in each."""
    seconds, in_ranks = len(readings) - 1, range(1, len(readings[0]))
    ratio, margin = _slowdown(ends, samples, range(first, first + seconds))
    return StepCost(
        statistics.median(after - before for before, after in pairwise(ends)),
        ratio,
        margin,
        (sum(readings[-1]) - sum(readings[0])) / seconds,
        max(readings[-1][n] - readings[0][n] for n in in_ranks) / seconds,
        max(after[n] - before[n] for before, after in pairwise(readings) for n in in_ranks),
    )


def _slowdown(ends: array.array, samples: array.array, seconds: range) -> tuple[float, float]:
    def steps_until(moment: float) -> float:
        index = bisect.bisect(ends, moment)
        return index + (moment - ends[index - 1]) / (ends[index] - ends[index - 1])

    def steps_in(start: float, length: float) -> float:
        return steps_until(start + length) - steps_until(start)

    lost = dict.fromkeys(seconds, 0.0)  # in steps
    for stroke in (second + part for second in seconds for part in (0, STROKE)):
        quiet = statistics.mean(steps_in(stroke + by, WINDOW) for by in QUIET_WINDOWS)
        lost[int(stroke)] += quiet - steps_in(stroke, WINDOW)
    for at in (each for each in samples if int(each) in seconds):
        around = steps_in(at - 2 * AFTER_SAMPLE, 2 * AFTER_SAMPLE)
        around += steps_in(at + AFTER_SAMPLE, 2 * AFTER_SAMPLE)
        lost[int(at)] += around / 4 - steps_in(at, AFTER_SAMPLE)
    made = steps_in(seconds.start, len(seconds)) / len(seconds)
    error = statistics.stdev(lost.values()) / math.sqrt(len(lost))
    return 1 + statistics.mean(lost.values()) / made, 1.96 * error / made


def describe(backend: str, ranks: int = 2) -> str:
    """One rank leaves a core free, as a GPU node's ranks do."""
    early, later = measure(backend, ranks)
    job = f"{backend}, {ranks} rank(s)"
    return f"{_row(f'{job}, first {EARLY} s', early)}\n{_row(f'{job}, later', later)}"


def _row(name: str, cost: StepCost) -> str:
    verdict = "met" if cost.ratio + cost.margin <= 1.005 else "MISSED"
    interval = f"{cost.ratio - cost.margin:.4f} to {cost.ratio + cost.margin:.4f}"
    return (
        f"| {name} | {1000 * cost.step:.2f} ms | "
        f"{cost.ratio:.4f} ({interval}) | "
        f"{cost.cpu_share:.2%}, {cost.share_in_rank:.2%} in a rank | "
        f"{1000 * cost.longest_pause:.2f} ms | 1.005 x: {verdict} |"
    )


if __name__ == "__main__":  # as on simulated GPUs, which have a Python of their own
    print(describe(sys.argv[1], *map(int, sys.argv[2:])))
