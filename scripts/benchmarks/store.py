"""The store of a real job under thousands of real clients."""

import os
import re
import subprocess
from pathlib import Path

from benchmarks.scale import SAFELAUNCH

CLIENTS, RANKS = 16384, 8
WORKER = Path(__file__).with_name("store_worker.py")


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
    # torch's client tries again after a refusal or a reset, but logs each.
    troubles = len(re.findall(r"(?im)^.*\[c10d\].*(refused|reset|failed|retry)", done.stderr))
    verdict = "met" if (served, troubles) == (CLIENTS, 0) else "MISSED"
    return f"| {CLIENTS} | {start:.1f} s | {restart:.1f} s | {served} | {troubles}: {verdict} |"
