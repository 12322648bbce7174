"""What we need of slurm.conf, from its files: a thousand agents must not all ask the controller."""

import contextlib
import functools
import glob
import os
import re
from pathlib import Path

from safelaunch_agent.model import hostlist
from safelaunch_agent.model.timeouts import LAST_MOMENT, TIME_TO_ANSWER
from safelaunch_agent.slurm import answers, commands
from safelaunch_agent.slurm.answers import SlurmError

CONFIG_FILES = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
DETECTED_GPUS = ("/dev/nvidia", "/dev/dri/renderD")  # gres.conf need not name these
STOCK_KILL_WAIT = 30


def grace_after_term() -> float:
    text = _setting("KillWait")
    kill_wait = int(text) if text.isdecimal() else STOCK_KILL_WAIT
    return max(kill_wait - LAST_MOMENT, kill_wait / 2, 1.0)


def is_on_this_machine() -> bool:
    return _file() is not None


def munge_socket() -> str | None:
    """None for munge's default."""
    found = re.search(r"(?:^|socket=)(/[^,]+)", _setting("AuthInfo"))
    return found[1] if found else None


def binds_cpus() -> bool:
    return _has_plugin("TaskPlugin")


def preempts() -> bool:
    return _has_plugin("PreemptType")


def requeues_preempted_jobs(partition: str) -> bool:
    """By the partition's mode, or else the cluster's. A QOS's own mode is in no file."""
    lines = re.findall(r"(?im)^[ \t]*PartitionName=(\S+)(.*)", _read())
    own = [
        answers.setting(rest, "PreemptMode")
        for name, rest in lines
        if name in (partition, "DEFAULT")
    ]
    clusters = answers.setting(re.sub(r"(?im)^[ \t]*PartitionName=.*", "", _read()), "PreemptMode")
    return "REQUEUE" in next(filter(None, [*reversed(own), clusters]), "").upper()


def gpu_file_stems() -> list[str]:
    """The names of the GPUs' device files, without their numbers."""
    named = re.findall(
        r"(?im)^[^#\n]*\bFile=(/\S*?)[\d\[][\d\[\],-]*(?![^\s,])", _file("gres.conf") or ""
    )
    return list(dict.fromkeys([*named, *DETECTED_GPUS]))


def address_of(node: str) -> str | None:
    """SLURM's name for a node need not be known to DNS. Only it knows a cloud node's address."""
    with contextlib.suppress(ValueError):
        for line in re.findall(r"(?im)^[ \t]*NodeName=.*", _read()):
            names, addresses, hosts = (
                hostlist.expand(answers.setting(line, field) or "")
                for field in ("NodeName", "NodeAddr", "NodeHostname")
            )
            if address := dict(zip(names, addresses or hosts, strict=False)).get(node):
                return address
    with contextlib.suppress(SlurmError):
        return commands.nodes([node])[0].address
    return None


def _has_plugin(name: str) -> bool:
    return _setting(name).rpartition("/")[2] not in ("", "none")


def _setting(name: str) -> str:
    return answers.setting(_read(), name) or ""


@functools.cache
def _read() -> str:
    if (text := _file()) is not None:
        return text
    with contextlib.suppress(SlurmError):  # a login node may have no file
        return commands.run(*commands.SHOW, "config", timeout=TIME_TO_ANSWER)
    return ""


def _file(name: str | None = None) -> str | None:
    """slurm.conf, or the file of that name beside it."""
    for path in map(Path, filter(None, (os.environ.get("SLURM_CONF"), *CONFIG_FILES))):
        with contextlib.suppress(OSError):
            return _with_includes(path.with_name(name or path.name), path.parent)
    return None


def _with_includes(path: Path, folder: Path) -> str:
    def included(line: re.Match[str]) -> str:
        name = line[1].replace("%c", os.environ.get("SLURM_CLUSTER_NAME", "*"))
        files = (Path(each) for each in sorted(glob.glob(str(folder / name))))
        # One that only SLURM's own user may read holds nothing that its commands need.
        return "\n".join(_with_includes(each, folder) for each in files if os.access(each, os.R_OK))

    text = path.read_text(errors="replace").replace("\\\n", "")
    return re.sub(r"(?im)^[ \t]*include[ \t]+([^\s#]+).*", included, text)
