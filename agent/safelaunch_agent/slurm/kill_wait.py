"""How long the ranks have after SLURM's SIGTERM, by the cluster's KillWait."""

import contextlib
import os
import re
from pathlib import Path

from safelaunch_agent.slurm import commands

CONFIG_FILES = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
STOCK_KILL_WAIT = 30
TIME_TO_REPORT = 2.0
CONFIG_TIMEOUT = 5.0


def grace_after_term() -> float:
    kill_wait = _kill_wait()
    return max(kill_wait - TIME_TO_REPORT, kill_wait / 2, 1.0)


def _kill_wait() -> int:
    """From the file where we can: a thousand agents should not all ask the controller."""
    config = None
    for path in filter(None, (os.environ.get("SLURM_CONF"), *CONFIG_FILES)):
        with contextlib.suppress(OSError):
            config = Path(path).read_text(errors="replace")
            break
    if config is None or re.search(r"(?im)^\s*include\s", config):
        with contextlib.suppress(commands.SlurmError):
            config = commands.run("scontrol", "show", "config", timeout=CONFIG_TIMEOUT)
    values = re.findall(r"(?im)^[^#\n]*?\bKillWait\s*=\s*(\d+)", config or "")
    return int(values[-1]) if values else STOCK_KILL_WAIT
