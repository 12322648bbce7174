"""Who could still wake this? The one question that the ending asks of whatever idles.

It is asked of each thread, whether that is a daemon, runs an exit handler, or belongs to a
descendant. Threads that wait only for each other will never run again, so a group of them is as
lively as its liveliest. `holders.py` asks it of a finished rank, and `orphans.py` of what the
ranks have left behind.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

# To sleep for longer than this is a way to say "for ever", and to wait it out would be a hang.
LONGEST_SLEEP = 24 * 3600.0


class Waker(enum.IntEnum):
    """The likeliest to lead to more work comes last."""

    THREAD = 0  # of the same process, through a lock, a queue or a join
    PROCESS = 1  # of those that are looked at, through its exit, a pipe or a socket
    CLIENT = 2  # one that has not yet connected
    TIMER = 3
    OUTSIDE = 4  # anything else, and so also any wait that cannot be read


DOING = {
    Waker.THREAD: "blocked with no timeout",
    Waker.PROCESS: "waiting for a pipe or a child with no timeout",
    Waker.CLIENT: "listening for clients",
    Waker.TIMER: "sleeping or polling",
    Waker.OUTSIDE: "waiting for something outside the job",
}


@dataclass(frozen=True)
class Waiter:
    """A thread, as the kernel shows it."""

    pid: int
    id: int
    waker: Waker
    # The seconds left of its timeout. Most calls show only its length, and not when it began.
    soonest: float = 0.0
    latest: float = 0.0
    name: str = ""
    sleeps: int = 0  # how often it has slept so far
    age: float = 0.0  # of its process
    only_sleeps: bool = False  # its call waits for nothing but the time
    read: int = 0  # bytes, so far
    written: int = 0

    @property
    def may_run_again(self) -> bool:
        """Even if all the others that are looked at stay as they are."""
        return self.waker > Waker.PROCESS


def liveliest(waiters: Iterable[Waiter]) -> Waiter | None:
    return max(waiters, key=lambda each: (each.waker, each.latest), default=None)


def longest_sleep(waiters: Iterable[Waiter], within: float = LONGEST_SLEEP) -> float:
    """How long it takes until every sleep has run out that can do so `within` that time."""
    within = min(within, LONGEST_SLEEP)
    return max((min(each.latest, within) for each in waiters if each.soonest <= within), default=0)
