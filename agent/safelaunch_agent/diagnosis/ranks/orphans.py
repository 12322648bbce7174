"""How long the ranks' descendants get once the ranks are gone: to finish, and then to die."""

import enum
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch_agent.diagnosis.ranks.bystanders import Program
from safelaunch_agent.diagnosis.ranks.wakers import Waiter, Waker, longest_sleep

SHORTEST_PAUSE = 5.0
TIME_TO_SHOW_WORK = 2.0  # after a sleep; one that is shorter still is mere polling
TERM_GRACE = 3.0
CLEANER_GRACE = 5.0
KILL_GRACE = 5.0


@dataclass(frozen=True)
class Orphans:
    """One look at all of them, since the idle one may be the far end of the busy one's pipe."""

    programs: Sequence[Program]
    threads: Sequence[Waiter]
    working: bool = False  # since the last look
    monitors: frozenset[int] = frozenset()  # neither their work nor their waits count

    @property
    def waiters(self) -> list[Waiter]:
        return [each for each in self.threads if each.pid not in self.monitors]

    @property
    def families(self) -> dict[int, list[Waiter]]:
        """By their oldest ancestor among the orphans."""
        parents = {each.pid: each.parent for each in self.programs}
        families = defaultdict(list)
        for waiter in self.waiters:
            oldest = waiter.pid
            while parents.get(oldest) in parents:
                oldest = parents[oldest]
            families[oldest].append(waiter)
        return families


class OrphanPatience:
    """The longer they have worked, the longer a pause is taken for a stall and not for the end.

    A flat `--exit-timeout` was rejected: every daemon works for a moment while it starts. For the
    same reason a family gets only one sleep beyond that pause, or a loop would never be ended.
    """

    def __init__(self, exit_timeout: float, now: float) -> None:
        self._limit = max(exit_timeout, SHORTEST_PAUSE)
        self._worked = 0.0
        self._looked_at = self._idle_since = now
        self._have_slept: set[int] = set()
        self._threads: list[tuple[int, int]] = []
        self.seems_futile = False  # so the next look need not wait for long

    def lasts(self, orphans: Orphans, output_is_held_up: bool, now: float) -> bool:
        if orphans.working:
            self._worked += now - self._looked_at
        if orphans.working or output_is_held_up:
            self._idle_since = max(self._idle_since, now)
        self._looked_at = now
        pause = min(max(self._worked, SHORTEST_PAUSE), self._limit)
        self._grant_sleeps(orphans, self._idle_since + pause, now)
        awaits_answer = any(each.waker is Waker.OUTSIDE for each in orphans.waiters)
        left = self._idle_since + (self._limit if awaits_answer else pause) - now

        # A second look tells a wait from a passing one, such as a shell's between two commands.
        threads, before = [(each.id, each.sleeps) for each in orphans.threads], self._threads
        seemed_futile, self._threads = self.seems_futile, threads
        may_wake = any(_may_wake_within(each, left) for each in orphans.waiters)
        self.seems_futile = not (may_wake or orphans.monitors or output_is_held_up)
        return left > 0 and not (self.seems_futile and seemed_futile and threads == before)

    def _grant_sleeps(self, orphans: Orphans, until: float, now: float) -> None:
        for family, waiters in orphans.families.items():
            sleepers = (each for each in waiters if each.waker is Waker.TIMER)
            sleep = longest_sleep(sleepers, within=self._limit)
            outlasts_pause = sleep > TIME_TO_SHOW_WORK and now + sleep + TIME_TO_SHOW_WORK > until
            if outlasts_pause and family not in self._have_slept:
                self._have_slept.add(family)
                self._idle_since = max(self._idle_since, now + sleep)


def _may_wake_within(waiter: Waiter, seconds: float) -> bool:
    """A server that nobody has called owes nobody anything."""
    return waiter.waker is Waker.OUTSIDE or (
        waiter.waker is Waker.TIMER and waiter.soonest < seconds
    )


class Force(enum.IntEnum):
    TERM = 0
    KILL = 1
    KILL_CLEANERS = 2  # last, since they remove leaked memory only once all the others are gone
    GIVE_UP = 3


class Escalation:
    def __init__(self, now: float, kill_now: bool) -> None:
        self._kill_at = now if kill_now else now + TERM_GRACE
        self._others_seen = now

    def force(self, others_left: bool, now: float) -> Force:
        """The others are all but the cleaners."""
        if others_left and now < self._kill_at + KILL_GRACE:
            self._others_seen = now
        overtime = now - self._others_seen - CLEANER_GRACE
        if overtime >= 0:
            return Force.GIVE_UP if overtime >= 1 else Force.KILL_CLEANERS
        return Force.KILL if now >= self._kill_at else Force.TERM
