"""How long the ranks' descendants get once the ranks are gone: to finish, and then to die."""

import enum
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch_agent.diagnosis.ranks.bystanders import Program
from safelaunch_agent.diagnosis.ranks.wakers import Waiter, Waker, longest_sleep
from safelaunch_agent.model.timeouts import TIME_TO_ANSWER

SHORTEST_PAUSE = 5.0
TIME_TO_SHOW_WORK = 2.0  # after a sleep; one that is shorter still is mere polling
STEEPEST_BACKOFF = 10
# Libraries try a lock again after 0.25 s at most, and sqlite reads 16 bytes each time.
EAGER_SLEEP = 0.3
BYTES_READ_PER_TRY = 128
TERM_GRACE = 3.0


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

    def polling(self, exit_timeout: float) -> set[int]:
        """The families that a timer would wake soon. Nothing shows what they would then do."""
        of_monitors = {each.pid for each in self.programs if each.parent in self.monitors}
        return {
            member.pid
            for waiters in self.families.values()
            if any(
                each.waker is Waker.TIMER and each.soonest <= max(exit_timeout, SHORTEST_PAUSE)
                for each in waiters
                if each.pid not in of_monitors
            )
            for member in waiters
        }


class OrphanPatience:
    """The longer they have worked, the longer a pause is taken for a stall and not for the end.

    A flat `--exit-timeout` was rejected: every daemon works for a moment while it starts. For the
    same reason a family gets only one sleep beyond that pause, or a loop would never be ended.
    It gets another only if that is longer, since a retry backs off and a monitor does not.
    """

    def __init__(self, exit_timeout: float, now: float) -> None:
        self._limit = max(exit_timeout, SHORTEST_PAUSE)
        self._worked = 0.0
        self._looked_at = self._idle_since = now
        self._awaited_answer_at = -math.inf
        self._longest_sleeps: dict[int, float] = {}  # by family: at most so long was its last
        self._threads: dict[int, Waiter] = {}
        self.seems_futile = False  # so the next look need not wait for long

    def lasts(self, orphans: Orphans, output_is_held_up: bool, now: float) -> bool:
        before, self._threads = self._threads, {each.id: each for each in orphans.threads}
        elapsed, self._looked_at = now - self._looked_at, now
        if orphans.working:
            self._worked += elapsed
        if orphans.working or output_is_held_up:
            self._idle_since = max(self._idle_since, now)
        pause = min(max(self._worked, SHORTEST_PAUSE), self._limit)
        self._grant_sleeps(orphans, self._idle_since + pause, elapsed if before else math.inf, now)
        if any(_awaits_answer(each, before.get(each.id), elapsed) for each in orphans.waiters):
            self._awaited_answer_at = now
        for_answer = min(self._idle_since + self._limit, self._awaited_answer_at + SHORTEST_PAUSE)
        left = max(self._idle_since + pause, for_answer) - now

        # A second look tells a wait from a passing one, such as a shell's between two commands.
        have_stirred = _sleep_counts(self._threads) != _sleep_counts(before)
        seemed_futile = self.seems_futile
        may_wake = any(_may_wake_within(each, left) for each in orphans.waiters)
        self.seems_futile = not (may_wake or orphans.monitors or output_is_held_up)
        return left > 0 and (have_stirred or not (self.seems_futile and seemed_futile))

    def _grant_sleeps(self, orphans: Orphans, until: float, unseen: float, now: float) -> None:
        """A sleep may have begun up to `unseen` seconds ago."""
        for family, waiters in orphans.families.items():
            sleepers = [each for each in waiters if each.waker is Waker.TIMER]
            sleep = longest_sleep(sleepers, within=self._limit)
            outlasts_pause = sleep > TIME_TO_SHOW_WORK and now + sleep + TIME_TO_SHOW_WORK > until
            last = self._longest_sleeps.get(family)
            if outlasts_pause and (last is None or last < sleep <= last * STEEPEST_BACKOFF):
                age = max(each.age for each in sleepers)
                self._longest_sleeps[family] = sleep + min(unseen, age)
                self._idle_since = max(self._idle_since, now + sleep)


def _sleep_counts(threads: dict[int, Waiter]) -> dict[int, int]:
    return {number: each.sleeps for number, each in threads.items()}


def _awaits_answer(waiter: Waiter, before: Waiter | None, elapsed: float) -> bool:
    """One that tries again and again in haste, with nothing to show for it, is no monitor.

    The lock itself seldom shows: it may be held on another node, or its file closed between tries.
    """
    if waiter.waker is Waker.OUTSIDE:
        return True
    if before is None or not waiter.only_sleeps or waiter.latest > EAGER_SLEEP:
        return False
    tries = waiter.sleeps - before.sleeps
    is_silent = waiter.written == before.written
    is_silent &= waiter.read - before.read <= tries * BYTES_READ_PER_TRY
    return is_silent and tries * EAGER_SLEEP >= elapsed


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
        if others_left and now < self._kill_at + TIME_TO_ANSWER:
            self._others_seen = now
        overtime = now - self._others_seen - TIME_TO_ANSWER
        if overtime >= 0:
            return Force.GIVE_UP if overtime >= 1 else Force.KILL_CLEANERS
        return Force.KILL if now >= self._kill_at else Force.TERM
