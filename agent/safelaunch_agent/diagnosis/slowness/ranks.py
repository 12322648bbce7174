"""One rank's summary, in the terms in which it is compared with its peers'."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from safelaunch_agent.model.slowness import NodeTimes, RankTimes
from safelaunch_agent.model.time_use import CollectiveTimes, Site, Use

FEWEST_STEPS = 3  # in which a cause must show; a single save says nothing of how often one comes
COMPARED = 32  # ranks of a side


@dataclass(slots=True, eq=False)
class Timed:
    node: NodeTimes
    times: RankTimes

    def share(self, use: Use) -> float:
        return self.times.shares.get(use, 0.0)

    @property
    def waiting(self) -> float:
        return self.share(Use.PEERS) + self.share(Use.GPU)

    @property
    def exposed(self) -> float:
        """The most that its work on the CPU can cost: while its GPU is busy, that is hidden."""
        gpu = self.times.gpu
        return 1.0 if gpu is None else gpu.idle or 0.0

    @property
    def collectives(self) -> CollectiveTimes | None:
        timed = self.times.gpu and self.times.gpu.collectives
        return timed if timed and timed.steps >= FEWEST_STEPS else None

    @property
    def needless(self) -> float:
        """The share in which it waits for ranks that are later than it."""
        if self.times.gpu is None:
            return self.times.needless
        return self.collectives.needless if self.collectives else 0.0


def median(values: Iterable[float], part: float = 0.5) -> float:
    """Of an even number, the upper one."""
    ordered = sorted(values)
    return ordered[int(part * len(ordered))] if ordered else 0.0


def some(ranks: Sequence[Timed]) -> Sequence[Timed]:
    return ranks[:: -(-len(ranks) // COMPARED)] if ranks else ()


def mean_share(ranks: Sequence[Timed], use: Use) -> float:
    return sum(each.share(use) for each in ranks) / max(len(ranks), 1)


def mean_sites(ranks: Sequence[Timed], fewest_steps: int = 0) -> dict[Site, float]:
    shares: defaultdict[Site, float] = defaultdict(float)
    for rank in ranks:
        for place, (share, steps) in rank.times.sites.items():
            if steps >= fewest_steps:
                shares[rank.node.sites[place]] += share / len(ranks)
    return shares


def ranks_and_hosts(ranks: Sequence[Timed]) -> tuple[tuple[int, ...], tuple[str, ...]]:
    ordered = sorted(ranks, key=lambda each: each.times.rank)
    hosts = dict.fromkeys(each.node.host for each in ordered)
    return tuple(each.times.rank for each in ordered), tuple(hosts)
