"""One node's ranks, as the events that real ones would cause. They train in steps of 3 s."""

import asyncio
import time
from collections.abc import Callable

from safelaunch_agent.model import events
from safelaunch_agent.model import instructions as do
from safelaunch_agent.model import rank_messages as says
from safelaunch_agent.model.ctl_messages import CtlQuery, NodeAnswer, RankVitals, Verb
from safelaunch_agent.model.messages import Placement
from safelaunch_agent.model.slowness import Contention, GpuTimes, NodeTimes, RankTimes
from safelaunch_agent.model.stacks import Frame, Stacks, ThreadStack
from safelaunch_agent.model.time_use import STATUS_SECONDS, Site, Use
from safelaunch_agent.model.waits import Wait, WaitKind

RANKS, STEP, SAVING = 8, 3.0, 25.0
TORCHS = "/venv/lib/python3.11/site-packages/torch/nn/modules/module.py"


def _threads(line: int, function: str) -> tuple[ThreadStack, ...]:
    inner = (Frame(TORCHS, 1700 + n, "_call_impl", "return forward_call(*args)") for n in range(12))
    return (ThreadStack("MainThread", (Frame("train.py", line, function), *inner)),)


IN_STEP, IN_LOADER = _threads(40, "step"), _threads(17, "next_batch")
SITES = tuple(Site(Use.COMPUTE, Frame("/home/user/model.py", n, "forward")) for n in range(10))


class SimulatedRanks:
    def __init__(self, placement: Placement, post: Callable[..., None]) -> None:
        self._first, self._post = placement.first_rank, post
        self._members = ((1, placement.world_size, 1),)  # rank 0 is the head's real one
        self._training = True
        self._stalled_at: int | None = None
        self._culprit: int | None = None
        self._all_say(says.Hello(), says.Initialising(), says.Initialised())

    def beat(self) -> None:
        step = self._stalled_at or int(time.monotonic() / STEP)
        for rank in range(RANKS) if self._training else ():
            waiting = bool(self._stalled_at) and rank != self._culprit
            self._post(events.RankSaid(rank, says.Beat(step, waiting, initialised=True)))

    def times(self, seconds: float) -> NodeTimes:
        """Of a healthy round."""
        steps, shares = round(seconds / STEP), {Use.COMPUTE: 0.5, Use.GPU: 0.48, Use.DATA: 0.02}
        sites = dict.fromkeys(range(len(SITES)), (0.05, steps))
        outside = {"gpu": GpuTimes(0.01, 1980), "contention": Contention(0.001, 12)}
        ranks = (
            RankTimes(rank, 600, 7, steps, STEP, shares, sites, communicates=True, **outside)
            for rank in range(self._first, self._first + RANKS)
        )
        return NodeTimes("", "", tuple(ranks), SITES)

    def stall(self, step: int, culprit: int) -> None:
        self._stalled_at, self._culprit = step, culprit - self._first

    def finish(self) -> None:
        self._training = False
        self._all_say(says.Returned(0), says.Arrived(1, exiting=True))

    def perform(self, instruction: do.NodeInstruction) -> None:
        match instruction:
            case do.Release(rank):
                self._post(events.RankExited(rank, 0))
            case do.SignalRank(rank, number) if self._stalled_at:
                self._post(events.RankExited(rank, -number))
            case do.SignalRank(rank):
                exited = events.RankExited(rank, 0)
                asyncio.get_running_loop().call_later(SAVING, self._post, exited)
            case do.MeasureWork(ranks):
                self._post(*(events.WorkSeen(rank, not self._stalled_at) for rank in ranks))
            case do.OrderRank(rank, says.Order.PROBE) if self._stalled_at:
                self._post(events.RankSaid(rank, self._evidence(rank)))
            case do.TakeStacks(rank):
                threads = IN_LOADER if rank == self._culprit else IN_STEP
                self._post(events.StacksTaken(rank, threads))

    async def answer(self, query: CtlQuery) -> NodeAnswer:
        ranks = range(self._first, self._first + RANKS)
        if query.verb is Verb.STACKS:
            return NodeAnswer(query.id, "", stacks=(Stacks(tuple(ranks), IN_STEP),))
        await asyncio.sleep(STATUS_SECONDS)
        vitals = (RankVitals(each, "running", 9, 0.4, 0.3, 7, 99.0, 2**33, 0.2) for each in ranks)
        return NodeAnswer(query.id, "", tuple(vitals))

    def _evidence(self, rank: int) -> says.Evidence:
        waits, count = rank != self._culprit, self._stalled_at
        wait = Wait(
            WaitKind.COLLECTIVE, "all_reduce", "0", "the default group", self._members, count, count
        )
        return says.Evidence(
            group_rank=self._first + rank,
            groups={"0": says.GroupProgress(count - (not waits), waits, True)},
            waits=(wait,) * waits,
            parked=True,
            in_wait=waits,
            blocked=waits,
        )

    def _all_say(self, *reports: says.RankNews) -> None:
        self._post(*(events.RankSaid(rank, each) for rank in range(RANKS) for each in reports))
