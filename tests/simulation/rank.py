"""A made-up rank that never beats: it works, returns, meets the others and exits."""

import collections
import signal

from safelaunch_agent.model import events
from safelaunch_agent.model.outlook import Hold, Outlook
from safelaunch_agent.model.rank_messages import (
    Arrived,
    AsksForStop,
    CallsMade,
    Order,
    Returned,
    ScriptError,
)
from simulation import fencing_promises, promises, slurm

# What it does about a stop signal. One that "saves" also has a handler for the warning.
MANNERS = ["dies", "dies", "saves", "ignores", "asks"]


class Rank:
    longest_freeze = 0.0

    def __init__(self, host, local_rank, placement):
        self.host, self.world, self.local_rank = host, host.world, local_rank
        self.number, self.attempt = placement.first_rank + local_rank, placement.attempt
        self.manner = self.world.random.choice(MANNERS)
        self.checking = placement.checking
        self.fails_check = self.checking and host.is_unfit
        self.alive, self.started_at, self.ran_until = True, self.world.now, None
        self.returned = self.at_barrier = self.succeeded = self.dying = self.failed = False
        self.asks = self.told_to_stop = self.died_asking = self.was_signalled = False
        self.signalled_at, self.busy_until = None, 0.0
        self.dismissed = False  # its script's status then stands, however it exits
        self.is_stranded = False  # it waits in a collective, on a node that is cut off
        self.notified = collections.Counter()
        self.hold = None  # what a thread of its own will do after the script's last line
        self.wakes_at = None  # if that thread sleeps once, and not in a loop
        self.lost_work = False
        self.saves_until = 0.0  # a periodic save is under way
        self._warning = None

    def start(self):
        random = self.world.random
        if self.manner == "asks":
            self.later(self.world.moment(), self.ask_for_stop)
        outlasts_cut = self.attempt == 0 and not self.checking and self.world.has_long_attempt
        longest = random.choice([2, 6, 24] if outlasts_cut else [2, 2, 6])
        self.later(0.5 + random.random() * longest, self.finish)

    @property
    def running(self):
        return self.alive and not (self.dying or self.returned)

    @property
    def heeds_warning(self):
        return self.manner == "saves" or self.told_to_stop

    def later(self, delay, action, *arguments):
        self.world.after(delay, action, *arguments)

    def say(self, report):
        if self.alive:
            self.host.handle(events.RankSaid(self.local_rank, report))

    def show(self, event):
        """What a look from outside finds, a moment later."""
        self.world.after(self.world.moment(), lambda: self.alive and self.host.handle(event))

    # The script

    def ask_for_stop(self):
        if self.running:
            self.asks = True
            self.say(AsksForStop())

    def finish(self):
        is_doomed = self.running and (self.host.is_flaky or self.number == self.world.bad_rank)
        if is_doomed and not self.checking:
            self.world.checkpoints.before_crash(self)
        if self.fails_check or (is_doomed and not self.checking):
            self.crash(1)
        elif self.running and not self.checking and self.world.fails_from_outside(self):
            self.say(Returned(1, ScriptError("OSError", from_outside=True)))
            self.crash(1)
        elif self.running and (
            self.world.head.store.is_stopped
            or self.is_stranded
            or self.world.now < max(self.busy_until, self.saves_until)
        ):
            self.later(1, self.finish)
        elif self.running:
            self.succeeded, self.returned, self.ran_until = not self.checking, True, self.world.now
            self.say(Returned(0, heeds_warning=self.heeds_warning))
            if self.hold is None:
                self.arrive()
            elif self.hold is Hold.WORKING:
                self.later(3 * self.world.timeouts.exit, self.arrive)
            elif self.hold is Hold.WAKEABLE and self.world.random.random() < 0.5:
                self.wakes_at = self.world.now + 12 * self.world.timeouts.exit
                self.later(self.wakes_at - self.world.now, self.arrive)

    def outlast_leases(self):
        """It trains on for long, whatever signal comes."""
        if self.running:
            self.manner, self.busy_until = "ignores", self.world.now + 30

    def arrive(self):
        if not (self.at_barrier or self.dying):
            self.at_barrier, self.hold = True, None
            self.say(Arrived(1, exiting=True))

    def crash(self, returncode):
        self.failed |= self.alive
        self.exit(returncode)

    def exit(self, returncode):
        if self.alive:
            self.vanish()
            self.fails_check |= self.checking and returncode != 0 and not self.dismissed
            self.host.handle(events.RankExited(self.local_rank, returncode))

    def vanish(self):
        self.alive, self.ran_until = False, self.ran_until or self.world.now

    # What its agent does to it

    def obey(self, order, call):
        if order is Order.HOLD_CALLS:
            self.later(0, self.say, CallsMade(1))
        elif order is Order.STOP_AT_CALL:
            self.told_to_stop |= not self.returned  # or it makes no more calls
            self.later(self.world.moment(), self.finish)
        elif order is Order.STOP_WAITING:
            promises.rank_is_dismissed(self)
            self.dismissed, self.lost_work = True, self.hold is Hold.WAKEABLE
            if self.manner != "ignores":
                self.later(self.world.moment(), self.arrive)
        elif order is Order.EXIT_NOW:
            self.later(self.world.moment(), self.exit, 0)

    def release(self):
        if self.at_barrier:
            self.later(self.world.moment(), self.exit, 0)
            if self.local_rank:  # it runs beneath a wrapper, which outlives its Python
                self.show(events.SpeakerLeft(self.local_rank, barriers=1))

    def notify(self, number):
        self.notified[number] += 1
        promises.rank_is_notified(self, number)

    def warn(self, warning):
        if self.manner in ("saves", "asks") and self.alive and warning != self._warning:
            self._warning = warning
            self.notify(warning.signal)
            self.later(0, self.host.handle, events.RankWarned(self.local_rank, warning))

    def look_for_save(self, again):
        def answer():
            files = ("last.pt",) * (self.world.now < self.saves_until)
            if self.alive:
                self.host.handle(events.SaveSeen(self.local_rank, files, (), self.manner != "dies"))

        self.later(0.1 * again, answer)

    def signal(self, number, only_if_caught):
        promises.save_may_be_cut(self)
        if number != signal.SIGKILL:
            promises.rank_is_signalled(self)
            self.was_signalled, self.signalled_at = True, self.world.now
        else:
            fencing_promises.rank_is_killed(self)
            slurm.rank_is_killed(self)
        if self.manner == "asks" and only_if_caught:
            return
        if number == signal.SIGKILL or self.manner in ("dies", "asks"):
            self.dying, self.died_asking = True, self.could_have_stopped
            deliver = self.world.after if number == signal.SIGKILL else self.later
            deliver(self.world.moment(), self.exit, -number)
        elif self.manner == "saves":
            self.dying = True
            self.later(self.world.random.random() * self.world.longest_save, self._save)

    def _save(self):
        if self.alive:
            self.world.checkpoints.after_signal(self)
            self.exit(0)

    @property
    def could_have_stopped(self):
        return self.asks and not self.returned

    def inspect(self):
        sleep = max(self.wakes_at - self.world.now, 0) if self.wakes_at else 1.0
        outlook = Outlook(
            self.hold or Hold.WORKING, asleep_for=sleep * (self.hold is Hold.WAKEABLE)
        )
        self.show(events.LingerSeen(self.local_rank, outlook))

    def measure_work(self):
        self.show(events.WorkSeen(self.local_rank, working=True))

    def take_stacks(self):
        self.show(events.StacksTaken(self.local_rank, ()))
