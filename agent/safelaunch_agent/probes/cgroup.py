"""Tells a kill for want of memory from any other SIGKILL, by the counters of cgroups v1 and v2."""

import contextlib
import re
from pathlib import Path

UNLIMITED = 2**60

# By version: the counter of kills, the limit, and the peak.
_FILES = {
    "cgroup": ("memory.oom_control", "memory.limit_in_bytes", "memory.max_usage_in_bytes"),
    "cgroup2": ("memory.events", "memory.max", "memory.peak"),
}


class MemoryWatch:
    """Over this process's own cgroup, which the ranks inherit."""

    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        self._folders, self._files = _locate(proc)
        self._kills_before = self._count_kills()

    def describe_kill(self) -> str | None:
        """The limit and the peak, if the kernel has killed a process here since the start."""
        if self._count_kills() <= self._kills_before:
            return None
        _, limit_file, peak_file = self._files
        limits = [(_number(each / limit_file) or UNLIMITED, each) for each in self._folders]
        limit, tightest = min(limits, key=lambda pair: pair[0])
        peak = _number(tightest / peak_file)
        figures = [
            f"limit {_size(limit)}" if limit < UNLIMITED else "the node's own, with no cgroup limit"
        ]
        return ", ".join(figures + ([f"peak {_size(peak)}"] if peak else []))

    def _count_kills(self) -> int:
        """In the nearest cgroup that counts them: one further up may hold other jobs."""
        for folder in self._folders:
            if found := re.search(r"^oom_kill (\d+)", _read(folder / self._files[0]), re.MULTILINE):
                return int(found[1])
        return 0


def _locate(proc: Path) -> tuple[list[Path], tuple[str, str, str]]:
    """The cgroup's folder and those above it."""
    entries = [line.split(":", 2) for line in _read(proc / "cgroup").splitlines()]
    on_v1 = [path for _, controllers, path in entries if "memory" in controllers.split(",")]
    kind = "cgroup" if on_v1 else "cgroup2"
    paths = on_v1 or [path for _, controllers, path in entries if not controllers]
    for line in _read(proc / "mountinfo").splitlines() if paths else ():
        mount, _, source = line.partition(" - ")
        (root, point), (type_, *_, options) = mount.split()[3:5], source.split()
        if type_ == kind and (kind == "cgroup2" or "memory" in options.split(",")):
            with contextlib.suppress(ValueError):
                inner = Path(paths[0]).relative_to(root)
                return [Path(point) / each for each in (inner, *inner.parents)], _FILES[kind]
    return [], _FILES[kind]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdecimal() else None


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
