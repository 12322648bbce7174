"""Made-up ranks that train as on gloo: they beat, meet in collectives, and give evidence.

The collectives do not use the agents' network, so a cut or a paused agent holds no rank up.
"""

import collections

from safelaunch_agent.model import events
from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.rank_messages import (
    Beat,
    CallsMade,
    Evidence,
    GroupProgress,
    Initialised,
    Initialising,
    Order,
    Returned,
    ScriptError,
)
from safelaunch_agent.model.stacks import Frame, ThreadStack
from safelaunch_agent.model.waits import Wait, WaitKind, to_spans
from simulation.rank import Rank

GROUPS = ("even steps", "odd steps")  # two, or no cycle of waits could be, or seem to be
LONGEST_STEP = 0.5
TORCHS_TIMEOUT = 20.0


class Training:
    """What the ranks of one attempt share, and the truth about their progress."""

    def __init__(self, world, size):
        self.world, self.size, self.members = world, size, to_spans(range(size))
        self.steps = world.random.randint(4, 12)
        self.asks = world.random.random() < 0.3
        self.ranks = []
        self.is_deadlocked = False
        self._present = collections.defaultdict(list)
        self._progress_at, self._longest_stall = world.time_awake, 0.0

    @property
    def longest_stall(self):
        return max(self._longest_stall, self.world.time_awake - self._progress_at)

    def enter(self, rank):
        present = self._present[rank.wait]
        present.append(rank)
        if len(present) == self.size:
            self._longest_stall, self._progress_at = self.longest_stall, self.world.time_awake
            for each in present:
                each.is_served = True
                each.later(0, each.end_step)

    def has_lost_a_peer(self, wait):
        present = self._present[wait]
        return any(not each.alive and each not in present for each in self.ranks)


class TrainingRank(Rank):
    def __init__(self, host, local_rank, placement, training):
        super().__init__(host, local_rank, placement)
        self.training = training
        training.ranks.append(self)
        if training.asks or self.manner == "asks":  # all ranks run the same script
            self.manner = "asks" if training.asks else "dies"
        self.step, self.enqueued = 0, dict.fromkeys(GROUPS, 0)
        self.wait, self.wait_at, self.is_served = None, 0.0, False
        self.is_busy = True
        self.instead_of_next_call = None  # a fault's doing
        self._calls, self._holds, self._is_held, self._stop_call = 0, False, False, None
        self._freezes, self._put_off = 0, []
        self._frozen_at = self._longest_freeze = 0.0
        self._last_seen = None

    def start(self):
        self.later(0, self._initialise)
        self.world.after(0, self._beat_on)

    def later(self, delay, action, *arguments):
        self.world.after(delay, self._unless_frozen, action, arguments)

    def _unless_frozen(self, action, arguments):
        if self._freezes:
            self._put_off.append((action, arguments))
        elif self.alive:
            action(*arguments)

    @property
    def longest_freeze(self):
        present = self.world.time_awake - self._frozen_at if self._freezes else 0.0
        return max(self._longest_freeze, present)

    def freeze(self):
        if not self._freezes:
            self._frozen_at = self.world.time_awake
        self._freezes += 1

    def thaw(self):
        self._longest_freeze = self.longest_freeze
        self._freezes -= 1
        put_off, self._put_off = self._put_off, []
        for action, arguments in put_off:
            self.later(0, action, *arguments)

    # The script

    def _initialise(self):
        self.say(Initialising())
        self.say(Initialised())
        if self.manner == "asks":
            self.ask_for_stop()
        self._begin_step()

    def _begin_step(self):
        self.later((0.3 + 0.7 * self.world.random.random()) * LONGEST_STEP, self._end_work)

    def _end_work(self):
        fault, self.instead_of_next_call = self.instead_of_next_call, None
        if self.running:
            (fault or self.call)()

    def call(self, operation="all_reduce", in_other_group=False):
        group = GROUPS[(self.step + in_other_group) % 2]
        self.enqueued[group] = sequence = self.enqueued[group] + 1
        self.wait = Wait(
            WaitKind.COLLECTIVE,
            operation,
            group,
            group,
            self.training.members,
            sequence,
            sequence,
            timeout=TORCHS_TIMEOUT,
        )
        self.wait_at, self.is_served, self.is_busy = self.world.time_awake, False, True
        self.training.enter(self)

    def end_step(self):
        if self.running:
            self.step, self.wait = self.step + 1, None
            self._go_on()

    def _go_on(self):
        """It calls `stop_requested()`, which may hold it."""
        self._is_held = self._holds and not self._stop_call
        if not self._is_held:
            self._calls += 1
            self.told_to_stop = bool(self._stop_call) and self._calls >= self._stop_call
            if self.told_to_stop or self.step == self.training.steps:
                self.finish()
            else:
                self._begin_step()

    @property
    def could_have_stopped(self):
        return super().could_have_stopped and not self.wait

    def _watch_wait(self):
        """As torch does."""
        if self.training.has_lost_a_peer(self.wait):
            self._raise("Connection closed by peer", Cause.LOST_PEER)
        elif self.world.time_awake - self.wait_at >= TORCHS_TIMEOUT:
            self._raise("Timed out waiting", Cause.TIMED_OUT)

    def _raise(self, text, kind):
        self.returned, self.ran_until = True, self.world.now
        self.say(Returned(1, ScriptError(text, kind, evidence=self._evidence())))
        self.later(self.world.moment(), self.exit, 1)

    # Our thread in it

    def _beat_on(self):
        if not self.alive:
            return
        if not self._freezes:
            self._beat()
            if self.running and self.wait and not self.is_served:
                self._watch_wait()
        elif not self.host.paused:
            self.host.handle(events.RankSeen(self.local_rank, stopped=True))
        self.world.after(self.world.timeouts.beat_interval, self._beat_on)

    def _beat(self):
        self.say(Beat(self.step, self.wait is not None, initialised=True, has_torch=True))

    def obey(self, order, call):
        self.later(0, self._obey, order, call)

    def _obey(self, order, call):
        self._beat()
        if order is Order.PROBE:
            self.say(self._evidence())
        elif order is Order.HOLD_CALLS:
            self._holds = True
            self.say(CallsMade(self._calls))
        elif order is Order.STOP_AT_CALL:
            self._stop_call = self._stop_call or call
            if self._is_held and self.running:
                self._go_on()
        else:
            super().obey(order, call)

    def _evidence(self):
        wait, place = self.wait, (self.step, self.wait)
        parked, self._last_seen = place == self._last_seen, place
        groups = {
            group: GroupProgress(count, bool(wait and wait.group == group), raises_on_close=True)
            for group, count in self.enqueued.items()
        }
        held = wait is not None
        waits = (wait,) if held else ()
        return Evidence(
            self.at_barrier, self.number, groups, waits, parked=parked, in_wait=held, blocked=held
        )

    # From outside

    def measure_work(self):
        rests = self.wait or self._freezes or self._is_held or self.at_barrier
        self.show(events.WorkSeen(self.local_rank, working=self.is_busy and not rests))

    def take_stacks(self):
        frame = Frame("train.py", 2, "reduce") if self.wait else Frame("train.py", 1, "work")
        if not self._freezes:
            self.obey(Order.PROBE, 0)
        self.show(events.StacksTaken(self.local_rank, (ThreadStack("MainThread", (frame,)),)))
