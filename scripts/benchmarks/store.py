"""The store of a real job under thousands of real clients."""

import os
import re
import subprocess
from itertools import chain
from pathlib import Path

from benchmarks.scale import SAFELAUNCH

CLIENTS, RANKS = 16384, 8
WORKER = Path(__file__).with_name("store_worker.py")


def _count_refusals() -> int:
    """By the kernel's counters, which begin at zero in a new network namespace."""
    lines = "".join(Path("/proc/net", name).read_text() for name in ("snmp", "netstat"))
    rows = [line.split() for line in lines.splitlines()]
    counts = dict(zip(chain(*rows[::2]), chain(*rows[1::2]), strict=True))
    return int(counts["AttemptFails"]) + int(counts["ListenDrops"])


def describe() -> str:
    options = "--standalone", f"--nproc-per-node={RANKS}", "--max-restarts=1"
    done = subprocess.run(
        [SAFELAUNCH, *options, WORKER, str(CLIENTS)],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stderr[-5000:]
    start, restart = (max(map(float, re.findall(f"met {n} (.*)", done.stdout))) for n in "01")
    served = sum(map(int, re.findall("ended (.*)", done.stdout)))
    # torch's client tries again after a refusal or a reset, and logs only the resets.
    troubles = len(re.findall(r"(?im)^.*\[c10d\].*(refused|reset|failed|retry)", done.stderr))
    troubles += _count_refusals()
    verdict = "met" if (served, troubles) == (CLIENTS, 0) else "MISSED"
    return f"| {CLIENTS} | {start:.1f} s | {restart:.1f} s | {served} | {troubles}: {verdict} |"
