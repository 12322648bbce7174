"""What we need of slurm.conf: the time to save after SIGTERM, and where munge listens."""

import contextlib
import functools
import os
import re
from pathlib import Path

from safelaunch_agent.slurm import commands

CONFIG_FILES = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
STOCK_KILL_WAIT = 30
TIME_TO_REPORT = 2.0
CONFIG_TIMEOUT = 5.0


def grace_after_term() -> float:
    kill_wait = int(_setting("KillWait", r"\d+") or STOCK_KILL_WAIT)
    return max(kill_wait - TIME_TO_REPORT, kill_wait / 2, 1.0)


def munge_socket() -> str | None:
    """None for munge's default."""
    found = re.search(r"(?:^|socket=)(/[^,]+)", _setting("AuthInfo", r"\S+") or "")
    return found[1] if found else None


def _setting(name: str, pattern: str) -> str | None:
    values = re.findall(rf"(?im)^[^#\n]*?\b{name}\s*=\s*({pattern})", _read())
    return values[-1] if values else None


@functools.cache
def _read() -> str:
    """From the file where we can: a thousand agents should not all ask the controller."""
    config = None
    for path in filter(None, (os.environ.get("SLURM_CONF"), *CONFIG_FILES)):
        with contextlib.suppress(OSError):
            config = Path(path).read_text(errors="replace")
            break
    if config is None or re.search(r"(?im)^\s*include\s", config):
        with contextlib.suppress(commands.SlurmError):
            config = commands.run("scontrol", "show", "config", timeout=CONFIG_TIMEOUT)
    return config or ""
