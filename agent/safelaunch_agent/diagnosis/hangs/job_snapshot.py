"""The whole job at one moment, rank by rank, with every time on the head's clock."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property

from msgspec.structs import replace

from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.places import Place, path_of, place_of
from safelaunch_agent.model.rank_snapshot import Activity, RankSnapshot
from safelaunch_agent.model.stacks import Frame, Stacks, ThreadStack, fold, users_frames
from safelaunch_agent.model.waits import WaitKind
from safelaunch_agent.model.wording import some_of

MOST_COMPARED = 16


class JobSnapshot:
    def __init__(
        self,
        nodes: Sequence[NodeSnapshot],
        now: float,
        silent_after: float = float("inf"),
        later: Sequence[NodeSnapshot] = (),
    ) -> None:
        """The stacks are those of the `later` snapshots, if there are any."""
        self._later = later
        self._places: dict[int, Place | None] = {}  # of the ranks that have failed
        self._words: dict[tuple[Frame, ...], str] = {}  # for each stack
        self.now = now
        self._nodes = sorted(nodes, key=lambda node: node.ranks.start)
        self.world_size = max((node.ranks.stop for node in nodes), default=0)
        self.ranks: dict[int, RankSnapshot] = {}  # a rank that is missing makes progress
        for node in nodes:
            if now - node.heard > silent_after:
                for rank in node.ranks:
                    self.ranks[rank] = RankSnapshot(rank, Activity.UNREACHABLE, node.heard)
                continue
            offset = node.on_heads_clock(0)
            for each in node.status.still_ranks:
                self.ranks[each.rank] = replace(
                    each,
                    progress_at=each.progress_at + offset,
                    work_at=each.work_at + offset,
                    wait_at=each.wait_at + offset,
                )
        self._settle_unrecorded_waits()

    def _settle_unrecorded_waits(self) -> None:
        """A rank waits in its latest collective only if a member has not started it."""
        unsettled = [s for s in self.ranks.values() if not all(w.recorded for w in s.waits)]
        fewest: dict[str | None, int] = {}
        for each in self.ranks.values() if unsettled else ():
            for group, count in each.enqueued.items():
                fewest[group] = min(count, fewest.get(group, count))
        for each in self.ranks.values() if unsettled else ():
            if each.activity is Activity.ENDED and not (each.enqueued or each.waits):
                fewest.clear()  # it has left without a word, so it may owe anything
        for each in unsettled:
            real = [w for w in each.waits if w.recorded or fewest.get(w.group, 0) < w.sequence]
            known = [wait for wait in real if wait.kind is not WaitKind.UNKNOWN]
            self.ranks[each.rank] = replace(each, waits=tuple(known or real))

    def rank(self, rank: int) -> RankSnapshot:
        """Of any rank, even one that makes progress."""
        return self.ranks.get(rank) or RankSnapshot(rank, Activity.WORKING, self.now, self.now)

    def hosts(self, ranks: Iterable[int]) -> str:
        starts = [node.ranks.start for node in self._nodes]
        nodes = (self._nodes[bisect_right(starts, rank) - 1] for rank in sorted(ranks))
        return some_of(dict.fromkeys(node.host for node in nodes))

    @cached_property
    def stacks(self) -> tuple[Stacks, ...]:
        return fold(each for node in self._later or self._nodes for each in node.status.stacks)

    @cached_property
    def _threads(self) -> dict[int, tuple[ThreadStack, ...]]:
        return {rank: each.threads for each in self.stacks if each.threads for rank in each.ranks}

    @cached_property
    def outlived(self) -> set[str]:
        """The errors in ranks that have gone on to wait for their peers."""
        waiting = (each for each in self.stacks if self.rank(each.ranks[0]).in_wait)
        return {thread.died_of for each in waiting for thread in each.threads}

    def add_last_frames(self, incidents: Iterable[Incident]) -> None:
        """Where a rank failed says more than where it stood afterwards."""
        for each in incidents:
            if each.rank is not None and each.frames:
                main = ThreadStack("MainThread", each.frames, ddp=each.ddp)
                self._places[each.rank] = each.origin.place if each.origin else None
                self._threads[each.rank] = main, *self.other_threads(each.rank)

    def main_thread(self, rank: int) -> ThreadStack:
        return self._threads[rank][0] if rank in self._threads else ThreadStack("", ())

    def other_threads(self, rank: int) -> tuple[ThreadStack, ...]:
        return self._threads.get(rank, ())[1:]

    def frames(self, rank: int) -> tuple[Frame, ...]:
        return users_frames(self.main_thread(rank).frames)

    def place(self, rank: int) -> str:
        """Such as " at train.py:12 in main", or nothing."""
        if place := self._places.get(rank):
            return f" at {place}"
        frames = self.main_thread(rank).frames
        if frames and frames not in self._words:
            others = self._paths_by_line.get(_line_of(frames), [])[:MOST_COMPARED]
            self._words[frames] = f" at {place_of(frames, others)}"
        return self._words.get(frames, "")

    @cached_property
    def _paths_by_line(self) -> dict[tuple[Frame, ...], list[tuple[Frame, ...]]]:
        """The commonest first."""
        paths: dict[tuple[Frame, ...], list[tuple[Frame, ...]]] = {}
        for main in (each.threads[0] for each in reversed(self.stacks) if each.threads):
            paths.setdefault(_line_of(main.frames), []).append(path_of(main.frames))
        return paths


def _line_of(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    return users_frames(path_of(frames))[-1:]
