"""What our watching adds to a DDP step, measured inside one job.

Two jobs differ by far more than is at stake. But all our beats and ticks come on strokes of the
clock, so one job's steps just after a stroke can be compared with those between two. The moments of
the samples are known too, and the steps after each are compared with those before it. Our CPU time
is counted as well, which would also show work at any other time.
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
from safelaunch_agent.model.time_use import SAMPLES
from safelaunch_agent.rank.timing.sampler import moment_of

WORKER = str(Path(__file__).with_name("step_worker.py"))
SECONDS = 100
STROKE, WINDOW = 0.25, 0.03
QUIET_WINDOWS = (-0.07, -0.04, 0.07, 0.1)  # their starts, from the stroke
SLOT, AFTER_SAMPLE = 120 / SAMPLES, 0.01  # with the default --slow-warning


@dataclass
class StepCost:
    step: float  # in seconds
    ratio: float
    margin: float  # of its 95% confidence interval
    cpu_share: float  # of one core, by all our threads and processes on the node
    share_in_rank: float  # the part of it that our thread in one rank takes
    longest_pause: float  # the most CPU time that our thread in a rank took for one beat


def measure(backend: str, count: int) -> StepCost:
    with tempfile.TemporaryDirectory() as folder:
        watching = ["--hang-timeout=600", f"--report={folder}/report.json"]
        if backend == "gloo":  # the simulated GPUs' Python lacks the optional package
            watching.append(f"--metrics-file={folder}/metrics.prom")
        script = WORKER, backend, SECONDS + 3, f"{folder}/ends"
        with running(*one_node("safelaunch", count), *watching, *script) as job:
            ranks = [words_after(job, "thread") for _ in range(count)]
            own = launchers_own(job, [int(pid) for pid, _ in ranks])
            threads = [Path(f"/proc/{pid}/task/{tid}/schedstat") for pid, tid in ranks]
            first = math.ceil(time.monotonic()) + 1
            strokes = [first + STROKE * n for n in range(round(SECONDS / STROKE))]
            readings = []
            for stroke in strokes:
                time.sleep(max(stroke + 0.14 - time.monotonic(), 0))  # outside all windows
                in_ranks = [int(each.read_text().split()[0]) / 1e9 for each in threads]
                readings.append([cpu_seconds(own), *in_ranks])
        ends = array.array("d", Path(folder, "ends").read_bytes())
    ratio, margin = _slowdown(ends, strokes)
    return StepCost(
        statistics.median(after - before for before, after in pairwise(ends)),
        ratio,
        margin,
        (sum(readings[-1]) - sum(readings[0])) / (strokes[-1] - strokes[0]),
        max(readings[-1][n] - readings[0][n] for n in range(1, count + 1))
        / (strokes[-1] - strokes[0]),
        max(
            after[n] - before[n]
            for before, after in pairwise(readings)
            for n in range(1, count + 1)
        ),
    )


def _slowdown(ends: array.array, strokes: list[float]) -> tuple[float, float]:
    def steps_until(moment: float) -> float:
        index = bisect.bisect(ends, moment)
        return index + (moment - ends[index - 1]) / (ends[index] - ends[index - 1])

    def steps_in_window(start: float) -> float:
        return steps_until(start + WINDOW) - steps_until(start)

    quiet = [statistics.mean(steps_in_window(at + by) for by in QUIET_WINDOWS) for at in strokes]
    per_stroke = statistics.mean(quiet) * STROKE / WINDOW
    lost = [(q - steps_in_window(at)) / per_stroke for q, at in zip(quiet, strokes, strict=True)]
    by_second = [statistics.mean(lost[n : n + 4]) for n in range(0, len(lost), 4)]
    for slot in range(math.ceil(strokes[0] / SLOT), math.floor(strokes[-1] / SLOT)):
        at = moment_of(slot, SLOT)
        before, now, after = (steps_until(at + by) for by in (-AFTER_SAMPLE, 0, AFTER_SAMPLE))
        by_second[int(at - strokes[0])] += (2 * now - before - after) * STROKE / per_stroke
    error = statistics.stdev(by_second) / math.sqrt(len(by_second))
    return 1 / (1 - statistics.mean(by_second)), 1.96 * error


def describe(backend: str, ranks: int = 2) -> str:
    """One rank leaves a core free, as a GPU node's ranks do."""
    cost = measure(backend, ranks)
    verdict = "met" if cost.ratio + cost.margin <= 1.005 else "MISSED"
    interval = f"{cost.ratio - cost.margin:.4f} to {cost.ratio + cost.margin:.4f}"
    return (
        f"| {backend}, {ranks} rank(s) | {1000 * cost.step:.2f} ms | "
        f"{cost.ratio:.4f} ({interval}) | "
        f"{cost.cpu_share:.2%}, {cost.share_in_rank:.2%} in a rank | "
        f"{1000 * cost.longest_pause:.2f} ms | 1.005 x: {verdict} |"
    )


if __name__ == "__main__":  # as on simulated GPUs, which have a Python of their own
    print(describe(sys.argv[1], *map(int, sys.argv[2:])))
