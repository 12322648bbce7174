"""Adds a node's samples up into the summary that the head gets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from safelaunch_agent.model.slowness import NodeTimes, RankTimes
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.time_use import WAITS, Site, TimeSlice, Use, site_of

MOST_SITES, SMALLEST_SHARE = 8, 0.002
MOST_KEPT = 2000  # sites of one rank, over hours


@dataclass
class Tally:
    """Of one rank, over some slices."""

    last: TimeSlice | None = None
    samples: int = 0
    steps: int = 0
    collectives: int = 0
    seconds: defaultdict[Site, float] = field(default_factory=lambda: defaultdict(float))
    steps_at: defaultdict[Site, int] = field(default_factory=lambda: defaultdict(int))
    needless: int = 0  # of the samples
    workers: defaultdict[Site, int] = field(default_factory=lambda: defaultdict(int))

    def add(self, slices: Sequence[TimeSlice], needless: int) -> None:
        self.needless += needless
        for taken in slices:
            self.last = taken
            self.samples += taken.samples
            self.steps += taken.steps.count
            self.collectives += taken.collectives
            for site, seconds, steps in taken.spent:
                has_room = site in self.seconds or len(self.seconds) < MOST_KEPT
                self.seconds[site if has_room else Site(site.use)] += seconds
                self.steps_at[site if has_room else Site(site.use)] += steps

    def add_workers(self, stacks: Sequence[Sequence[Frame]]) -> None:
        for frames in filter(is_loading, stacks):
            self.workers[site_of(frames)] += 1

    def sum_up(self, rank: int, places: dict[Site, int]) -> RankTimes:
        """`places` numbers the sites of the whole node."""
        if not (self.last and (whole := sum(self.seconds.values()))):
            return RankTimes(rank)
        shares: dict[Use, float] = {}
        for site, seconds in self.seconds.items():
            shares[site.use] = shares.get(site.use, 0.0) + seconds / whole
        own = (each for each in self.seconds if each.use not in WAITS)
        commonest = sorted(own, key=self.seconds.__getitem__, reverse=True)
        # Each use keeps its own commonest, which a model's many lines would crowd out.
        firsts = {each.use: each for each in reversed(commonest)}.values()
        return RankTimes(
            rank,
            self.samples,
            self.last.steps.last,
            self.steps,
            whole / self.steps if self.steps else 0.0,
            shares,
            {
                places.setdefault(each, len(places)): (share, self.steps_at[each])
                for each in (*commonest[:MOST_SITES], *firsts)
                if (share := self.seconds[each] / whole) >= SMALLEST_SHARE
            },
            min(self.needless / max(self.samples, 1), shares.get(Use.PEERS, 0.0)),
            self.collectives > 0 or self.last.in_pipeline,
            self.last.in_pipeline,
            self.last.has_subgroups,
            max(self.workers, key=self.workers.__getitem__, default=None),
        )


def is_loading(frames: Sequence[Frame]) -> bool:
    """A worker is otherwise idle."""
    return any(each.function == "fetch" and each.file.endswith("/fetch.py") for each in frames)


def count_needless(slices: Mapping[int, Sequence[TimeSlice]]) -> dict[int, int]:
    """For each rank, the samples in which it waited while another worked.

    While all wait, the network is at work. Other nodes' ranks are sampled at other moments, so this
    is a lower bound.
    """

    def slots(own: Sequence[TimeSlice], waited: bool) -> set[int]:
        return {n for e in own for n, each in enumerate(e.waited, e.first_slot) if each == waited}

    someone_worked = set().union(*(slots(own, False) for own in slices.values()))
    return {rank: len(slots(own, True) & someone_worked) for rank, own in slices.items()}


def sum_up(
    node: NodeTimes, tallies: Mapping[int, Tally], outside: Sequence[RankTimes]
) -> NodeTimes:
    """`outside` has for each rank what its samples do not show."""
    places: dict[Site, int] = {}
    ranks = tuple(
        replace(
            tallies[each.rank].sum_up(each.rank, places),
            gpu=each.gpu,
            contention=each.contention,
            change=each.change,
        )
        for each in outside
    )
    return replace(node, ranks=ranks, sites=tuple(places))


def mean_shares(ranks: Sequence[RankTimes]) -> dict[Use, float]:
    shares: dict[Use, float] = {}
    for rank in ranks:
        for use, share in rank.shares.items():
            shares[use] = shares.get(use, 0.0) + share / len(ranks)
    return shares


def in_brief(node: NodeTimes) -> NodeTimes:
    """For a round with too few samples for a note: only the ranks' mean, for the metrics."""
    shares = mean_shares(node.ranks)
    means = (
        RankTimes(each.rank, each.samples, each.step, each.steps, each.step_seconds, shares)
        for each in node.ranks[:1]
    )
    return replace(node, ranks=tuple(means), sites=(), is_rough=True)
