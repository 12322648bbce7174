"""On a made-up machine: 2 sockets of 2 NUMA nodes, each with 2 caches of 2 cores of 2 threads."""

import pytest

from safelaunch.cli.numa import Topology
from safelaunch_agent.model.launch_error import LaunchError

GPU_NODES = [0, 0, 0, 3, -1]
GPUS = [f"0000:{bus:02x}:00.0" for bus in range(len(GPU_NODES))]


@pytest.fixture
def sysfs(tmp_path):
    def write(path, value):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{value}\n")

    def block(cpu, size):
        return f"{cpu // size * size}-{cpu // size * size + size - 1}"

    for gpu, node in zip(GPUS, GPU_NODES, strict=True):
        write(f"bus/pci/devices/{gpu}/numa_node", node)
    for cpu in range(32):
        write(f"devices/system/node/node{cpu // 8}/cpulist", block(cpu, 8))
        folder = f"devices/system/cpu/cpu{cpu}"
        write(f"{folder}/topology/physical_package_id", cpu // 16)
        write(f"{folder}/topology/thread_siblings_list", block(cpu, 2))
        for index, (level, kind, size) in enumerate([(1, "Data", 2), (3, "Unified", 4)]):
            write(f"{folder}/cache/index{index}/level", level)
            write(f"{folder}/cache/index{index}/type", kind)
            write(f"{folder}/cache/index{index}/shared_cpu_list", block(cpu, size))
    return tmp_path


@pytest.mark.parametrize(
    ("mode", "spans"),
    [
        ("node", [(0, 8), (0, 8), (0, 8), (24, 32)]),
        ("socket", [(0, 16), (0, 16), (0, 16), (16, 32)]),
        ("exclusive", [(0, 4), (4, 6), (6, 8), (24, 32)]),
        ("core-complex", [(0, 4), (4, 8), (0, 4), (24, 28)]),
    ],
)
def test_modes(sysfs, mode, spans):
    topology = Topology(GPUS[:4], set(range(32)), sysfs)
    assert [topology.cpus_for(mode, gpu) for gpu in range(4)] == [set(range(*s)) for s in spans]


def test_only_the_jobs_own_cpus_are_used(sysfs):
    topology = Topology(GPUS, {2, 3, 9}, sysfs)
    assert topology.cpus_for("node", 4) == {2, 3}
    with pytest.raises(LaunchError, match="leaves GPU 3 none of this job's CPUs"):
        topology.cpus_for("node", 3)
