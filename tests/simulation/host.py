"""One simulated machine: a real `Node`, with made-up ranks and a made-up guard."""

import signal

from safelaunch_agent.model import events
from safelaunch_agent.model import instructions as do
from safelaunch_agent.model.messages import AgentKilled, Directive
from safelaunch_agent.model.rank_messages import Arrived, AsksForStop, CallsMade, Order, Returned
from safelaunch_agent.model.timeouts import IMPATIENT_SILENCE
from safelaunch_agent.protocol import node
from simulation import promises

TICK = 1.0
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Rank:
    """It works, returns, meets the others and exits, unless something gets in its way."""

    def __init__(self, host, local_rank, checking):
        self.host, self.world, self.local_rank = host, host.world, local_rank
        self.alive, self.succeeded, self.at_barrier, self.dying = True, False, False, False
        self.manner = self.world.random.choice(["dies", "dies", "saves", "ignores", "asks"])
        self.checking, self.fails_check = checking, checking and host.is_unfit
        self.asks = self.died_asking = False
        if self.manner == "asks":
            self.world.after(self.world.moment(), self.ask_for_stop)
        self.world.after(
            0.5 + self.world.random.random() * self.world.random.choice([2, 2, 6]), self.finish
        )

    def ask_for_stop(self):
        if self.alive and not self.dying:
            self.asks = True
            self.host.handle(events.RankSaid(self.local_rank, AsksForStop()))

    def obey(self, order):
        if order is Order.HOLD_CALLS:
            self.world.after(0, self.host.handle, events.RankSaid(self.local_rank, CallsMade(1)))
        elif order is Order.STOP_AT_CALL:
            self.world.after(self.world.moment(), self.finish)

    def finish(self):
        if self.fails_check:
            self.exit(1)
        elif self.alive and not (self.dying or self.at_barrier):
            self.succeeded, self.at_barrier = not self.checking, True
            for report in (Returned(0), Arrived(1, exiting=True)):
                self.host.handle(events.RankSaid(self.local_rank, report))

    def release(self):
        if self.at_barrier:
            self.world.after(self.world.moment(), self.exit, 0)

    def signal(self, number, only_if_caught):
        if self.manner == "asks" and only_if_caught:
            return
        if number == signal.SIGKILL or self.manner in ("dies", "asks"):
            self.dying, self.died_asking = True, self.asks and not self.at_barrier
            self.world.after(self.world.moment(), self.exit, -number)
        elif self.manner == "saves":
            self.dying = True
            self.world.after(self.world.random.random() * 1.5, self.exit, 0)

    def exit(self, returncode):
        if self.alive:
            self.alive = False
            self.fails_check |= self.checking and returncode != 0
            self.host.handle(events.RankExited(self.local_rank, returncode))


class Host:
    def __init__(self, world, info, timeouts, born):
        self.world, self.info, self.name, self.born = world, info, info.host, born
        self._asleep = born - world.random.random() * 1000  # no two clocks agree
        self._paused_at, self._deferred = None, []
        head = "node0" if world.hosts else None
        self.machine = node.Node(info, head, timeouts, STOP_SIGNALS, born - self._asleep)
        self.ranks, self.placements = [], {}
        self.has_descendants = self.killed = False
        self.guard_was_heard = False
        self.verdict = None
        self.signalled = self.is_unfit = False
        self.out_of_touch = False  # for long enough that either side may give the other up
        self.missed_verdict = False
        self.newest_serial = 0  # of those that the head has heard
        self._last_contact = {True: born, False: born}  # by whether the head was the receiver
        self._sweep = None

    @property
    def running(self):
        return not (self.killed or self.verdict)

    @property
    def paused(self):
        return self._paused_at is not None

    @property
    def live_ranks(self):
        return [rank for rank in self.ranks if rank.alive]

    def clock(self):
        return self.world.now - self._asleep

    def defer(self, action, event):
        if self.paused:
            self._deferred.append((action, event))
        return self.paused

    def pause(self):
        if not self.paused:
            self._paused_at = self.world.now

    def resume(self):
        if self.paused:
            self._asleep += self.world.now - self._paused_at
            self._paused_at, deferred, self._deferred = None, self._deferred, []
            for action, event in deferred:
                action(event)

    def note_contact(self, upward):
        self.is_out_of_touch()
        self._last_contact[upward] = self.world.now

    def is_out_of_touch(self):
        silence = self.world.now - min(self._last_contact.values())
        self.out_of_touch |= silence > IMPATIENT_SILENCE and self is not self.world.head.host
        return self.out_of_touch

    def note_loss(self, message):
        self.missed_verdict |= getattr(message, "verdict", None) is not None

    def handle(self, event):
        if not self.running or self.world.now < self.born or self.defer(self.handle, event):
            return
        self.world.log(self, "hears", event)
        if isinstance(event, Directive):
            self.note_contact(upward=False)
        self.signalled |= isinstance(event, events.Signalled) and event.number in STOP_SIGNALS
        for instruction in self.machine.handle([event], self.clock()):
            self.world.log(self, "does", instruction)
            self.perform(instruction)

    def perform(self, instruction):
        world, head = self.world, self.world.head
        match instruction:
            case do.SendStatus(status):
                world.send(self, head.host, head.handle, status)
            case do.StartRanks(placement):
                promises.ranks_start(self, placement)
                self.ranks = [Rank(self, n, placement.checking) for n in range(self.info.ranks)]
                self.placements[placement.attempt] = placement, self.ranks
                self.has_descendants = True
            case do.SignalRank(local_rank, number, only_if_caught):
                self.ranks[local_rank].signal(number, only_if_caught)
            case do.OrderRank(local_rank, order):
                self.ranks[local_rank].obey(order)
            case do.Release(local_rank):
                self.ranks[local_rank].release()
            case do.Sweep():
                self._sweep = instruction
                world.after(world.moment(), self._finish_sweep, instruction)
            case do.Exit(verdict):
                self.verdict = verdict
                promises.node_concludes(self, verdict)
                if self is not head.host:
                    world.after(
                        world.slowest,
                        world.send,
                        self,
                        head.host,
                        head.handle,
                        events.HungUp(self.name),
                    )

    def _finish_sweep(self, sweep):
        if sweep is self._sweep:
            self.has_descendants = False
            self.handle(events.Swept())

    def kill(self, with_guard):
        """A guard that survives ends the ranks, and tells the head before and after."""
        world, head = self.world, self.world.head
        if (
            self.killed
            or world.now < self.born
            or not (self.running or (self is head.host and head.running))
        ):
            return
        self.killed = True
        for rank in self.live_ranks:
            rank.dying = True
        world.after(0 if with_guard else 1, self._end_ranks, with_guard)
        if self is head.host:
            world.head_is_gone()
            return
        world.send(self, head.host, head.handle, events.HungUp(self.name))
        if not with_guard:
            world.send(self, head.host, head.handle, AgentKilled(self.name, clear=False))

    def _end_ranks(self, with_guard):
        for rank in self.ranks:
            rank.alive = False
        self.has_descendants, head = False, self.world.head
        if not with_guard and self is not head.host:
            self.world.send(self, head.host, head.handle, AgentKilled(self.name, clear=True))
