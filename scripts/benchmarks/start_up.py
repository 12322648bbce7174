"""What we add to a rank before its script's first line, and a launch on a slow file system."""

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import jobs

RUNS = 15
WAYS = ["safelaunch"], ["safelaunch", "--no-instrument"]
PROBE = """
import time
cpu = time.process_time()
print("cost", cpu, open("/proc/self/statm").read().split()[1])
"""


def added_to_rank() -> tuple[float, float]:
    """Milliseconds of CPU, and megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(PROBE)
        pairs = [[_cost(*way, script) for way in WAYS] for _ in range(RUNS)]
    return tuple(statistics.median(ours[n] - bare[n] for ours, bare in pairs) for n in (0, 1))


def files_added(first_line: str) -> int:
    """Up to the end of that line."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(first_line + PROBE)
        ours, bare = (_count_files(way, script) for way in WAYS)
    return ours - bare


def _cost(*command: object) -> tuple[float, float]:
    with jobs.running(*command) as job:
        cpu, pages = jobs.words_after(job, "cost")
    return 1000 * float(cpu), int(pages) * 4096 / 1e6


def _count_files(launcher: list[str], script: Path) -> int:
    log = script.with_name("calls")
    trace = "strace", "--trace=open,openat", f"--output={log}", sys.executable, script
    with jobs.running(*launcher, "--no-python", *trace):
        pass
    before_script = log.read_text().partition("/proc/self/statm")[0]
    return len(re.findall(r'(?m)^open.*"/(?!proc/|dev/).* = \d+$', before_script))


def launch_on_slow_files(launcher: str, preload: bool = False) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("slow_files.c"), f"{folder}/slow_files.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        return jobs.launch(launcher, 8, preload, LD_PRELOAD=library)
