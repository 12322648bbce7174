"""Judges from each node's facts whether a job can run on it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

SMALLEST_SHM = 64 * 2**20  # what a container gets unless somebody thinks of it
FEWEST_DESCRIPTORS = 1024


class Facts(Struct, frozen=True):
    host: str
    versions: dict[str, str]
    script: str  # empty if there is no file to compare
    script_digest: str | None
    gpus: int
    ranks: int  # that have to share them
    shm_free: int
    descriptors: int
    unreachable: str = ""  # why the first node could not connect to this one


def find_problems(nodes: Sequence[Facts]) -> list[tuple[int, str]]:
    """Each with the index of its node, and with its mend."""
    versions = {
        name: _usual([node.versions.get(name) for node in nodes]) for name in nodes[0].versions
    }
    digest = _usual([node.script_digest for node in nodes if node.script_digest])
    some_have_gpus = any(node.gpus for node in nodes)
    return [
        (index, problem)
        for index, node in enumerate(nodes)
        for problem in _judge(node, versions, digest, some_have_gpus)
    ]


def _usual(values: Sequence[str | None]) -> str | None:
    """In a tie, the head's."""
    return next((value for value, _ in Counter(values).most_common(1)), None)


def _judge(
    node: Facts, versions: dict[str, str | None], digest: str | None, wants_gpus: bool
) -> Iterator[str]:
    for name, usual in versions.items():
        if (own := node.versions.get(name)) != usual:
            yield f"has {name} {own}, and others {usual}; use one environment on all nodes"
    if node.script and node.script_digest is None:
        yield f"cannot read {node.script}; put it on a shared file system, or copy it there"
    elif node.script_digest != digest:
        yield f"has another {node.script} than the others; copy the same one to every node"
    if wants_gpus and node.gpus < node.ranks:
        yield f"has {node.gpus} GPU(s) for {node.ranks} rank(s); lower --nproc-per-node"
    if node.shm_free <= SMALLEST_SHM:
        yield f"has {node.shm_free >> 20} MiB free in /dev/shm; clear it, or enlarge it"
    if node.descriptors < FEWEST_DESCRIPTORS:
        yield f"allows {node.descriptors} open files; raise ulimit -n to {FEWEST_DESCRIPTORS}"
    if node.unreachable:
        yield f"cannot be reached {node.unreachable}; check its name, routes and firewall"
