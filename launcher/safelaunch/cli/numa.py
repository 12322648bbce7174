"""Chooses the CPUs near a GPU, from the topology in sysfs."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from safelaunch_agent.model.launch_error import LaunchError

MODES = ("node", "socket", "exclusive", "core-complex")


class Topology:
    def __init__(self, gpus: Sequence[str], allowed: set[int], sysfs: Path = Path("/sys")) -> None:
        """`gpus` are PCI addresses, in the order of torch's device indices."""
        self._gpus = gpus
        self._allowed = allowed
        self._sysfs = sysfs
        self._cpus = sysfs / "devices/system/cpu"

    def cpus_for(self, mode: str, gpu: int) -> frozenset[int]:
        try:
            cpus = self._choose(mode, gpu)
        except (OSError, ValueError) as error:
            raise LaunchError(
                f"--numa-binding cannot read the topology: {error}; drop it"
            ) from None
        if not cpus:
            raise LaunchError(
                f"--numa-binding {mode} leaves GPU {gpu} none of this job's CPUs; "
                "ask for more CPUs, or drop it"
            )
        return frozenset(cpus)

    def _choose(self, mode: str, gpu: int) -> set[int]:
        node = self._node_of(gpu)
        near = parse_list(self._read(f"devices/system/node/node{node}/cpulist"))
        if mode == "socket":
            sockets = {self._socket_of(cpu) for cpu in near}
            return {cpu for cpu in self._allowed if self._socket_of(cpu) in sockets}
        near &= self._allowed
        if mode == "node" or not near:
            return near
        neighbours = [each for each in range(len(self._gpus)) if self._node_of(each) == node]
        place = neighbours.index(gpu)
        if mode == "core-complex":
            complexes = sorted(_group(near, self._last_level_cache_of), key=len, reverse=True)
            return complexes[place % len(complexes)]
        cores = _group(near, self._core_of)
        share, extra = divmod(len(cores), len(neighbours))
        first = place * share + min(place, extra)
        return set().union(*cores[first : first + share + (place < extra)])

    def _read(self, path: str) -> str:
        return (self._sysfs / path).read_text().strip()

    def _node_of(self, gpu: int) -> int:
        """The kernel says -1 on a machine that has only one."""
        return max(0, int(self._read(f"bus/pci/devices/{self._gpus[gpu]}/numa_node")))

    def _socket_of(self, cpu: int) -> str:
        return self._read(f"devices/system/cpu/cpu{cpu}/topology/physical_package_id")

    def _core_of(self, cpu: int) -> str:
        return self._read(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")

    def _last_level_cache_of(self, cpu: int) -> str:
        caches = [
            (int((cache / "level").read_text()), (cache / "shared_cpu_list").read_text())
            for cache in (self._cpus / f"cpu{cpu}/cache").glob("index*")
            if (cache / "type").read_text().strip() in ("Unified", "Data")
        ]
        return max(caches)[1]


def _group(cpus: Iterable[int], key: Callable[[int], str]) -> list[set[int]]:
    groups: dict[str, set[int]] = {}
    for cpu in sorted(cpus):
        groups.setdefault(key(cpu), set()).add(cpu)
    return list(groups.values())


def parse_list(text: str) -> set[int]:
    spans = (span.partition("-") for span in text.split(",") if span)
    return {cpu for first, _, last in spans for cpu in range(int(first), int(last or first) + 1)}
