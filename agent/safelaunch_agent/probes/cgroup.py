"""Reads from the counters of cgroups v1 and v2 whether memory, processes or CPU have run out."""

import contextlib
import re
from pathlib import Path

from safelaunch_agent.probes.procfs import read_file, read_number

UNLIMITED = 2**60

# By version: the counter of kills, the limit, and the peak.
_FILES = {
    "cgroup": ("memory.oom_control", "memory.limit_in_bytes", "memory.max_usage_in_bytes"),
    "cgroup2": ("memory.events", "memory.max", "memory.peak"),
}


class MemoryWatch:
    """Over this process's own cgroup, which the ranks inherit."""

    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        self._folders, kind = _locate(proc, "memory")
        self._files = _FILES[kind]
        self._kills_before = self._count_kills()

    def describe_kill(self) -> str | None:
        """The limit and the peak, if the kernel has killed a process here since the start."""
        if self._count_kills() <= self._kills_before:
            return None
        _, limit_file, peak_file = self._files
        limits = [(read_number(each / limit_file) or UNLIMITED, each) for each in self._folders]
        limit, tightest = min(limits, key=lambda pair: pair[0])
        peak = read_number(tightest / peak_file)
        figures = [
            f"limit {_size(limit)}" if limit < UNLIMITED else "the node's own, with no cgroup limit"
        ]
        return ", ".join(figures + ([f"peak {_size(peak)}"] if peak else []))

    def _count_kills(self) -> int:
        """In the nearest cgroup that counts them: one further up may hold other jobs."""
        for folder in self._folders:
            if found := re.search(
                r"^oom_kill (\d+)", read_file(folder / self._files[0]), re.MULTILINE
            ):
                return int(found[1])
        return 0


class ProcessWatch:
    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        self._folders, _ = _locate(proc, "pids")
        self._refusals_before = self._count_refusals()

    def limit_reached(self) -> int | None:
        """The tightest, if the kernel has refused a thread or a process here since the start."""
        limits = filter(None, (read_number(each / "pids.max") for each in self._folders))
        return min(limits, default=None) if self._count_refusals() > self._refusals_before else None

    def _count_refusals(self) -> int:
        """Some kernels count them where the process is, and others where the limit is."""
        counts = (
            re.search(r"max (\d+)", read_file(each / "pids.events")) for each in self._folders
        )
        return sum(int(each[1]) for each in counts if each)


def time_throttled(pid: int) -> float:
    """The seconds for which a quota has held that process's cgroups back."""
    folders, _ = _locate(Path(f"/proc/{pid}"), "cpu")
    stats = "".join(read_file(each / "cpu.stat") for each in folders)
    found = re.findall(r"^throttled_(usec|time) (\d+)", stats, re.MULTILINE)
    return sum(int(count) / (1e6 if unit == "usec" else 1e9) for unit, count in found)


def _locate(proc: Path, controller: str) -> tuple[list[Path], str]:
    """The cgroup's folder and those above it, and their file system's type."""
    entries = [line.split(":", 2) for line in read_file(proc / "cgroup").splitlines()]
    on_v1 = [path for _, controllers, path in entries if controller in controllers.split(",")]
    kind = "cgroup" if on_v1 else "cgroup2"
    paths = on_v1 or [path for _, controllers, path in entries if not controllers]
    for line in read_file(proc / "mountinfo").splitlines() if paths else ():
        mount, _, source = line.partition(" - ")
        (root, point), (type_, *_, options) = mount.split()[3:5], source.split()
        if type_ == kind and (kind == "cgroup2" or controller in options.split(",")):
            with contextlib.suppress(ValueError):
                inner = Path(paths[0]).relative_to(root)
                return [Path(point) / each for each in (inner, *inner.parents)], kind
    return [], kind


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
