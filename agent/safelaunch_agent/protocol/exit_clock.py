"""Decides when finished ranks have idled for too long.

There is one clock for the whole job. A clock for each rank was rejected: a thread that waits in a
collective looks blocked, though the thread that it waits for, on another node, is at work.
"""

from safelaunch_agent.model.messages import Hold
from safelaunch_agent.model.reminder import FIRST_NOTICE

POLLING_FACTOR = 10
SECOND_CHANCE = 2.0  # for a rank that is blocked again after it was told to stop waiting


class ExitClock:
    def __init__(self, exit_timeout: float, now: float) -> None:
        self._timeout = exit_timeout
        self._idle_since = self._blocked_since = now
        self.overdue = False
        self.dismissals = 0

    def advance(self, hold: Hold, now: float) -> None:
        if hold is not Hold.BLOCKED:
            self._blocked_since = now
        if hold in (Hold.NOTHING, Hold.WORKING):
            self._idle_since = now
        idle, blocked = now - self._idle_since, now - self._blocked_since
        if self.dismissals:
            expired = blocked >= SECOND_CHANCE or idle >= max(self._timeout, SECOND_CHANCE)
        else:
            expired = blocked >= self._timeout or idle >= POLLING_FACTOR * self._timeout
        self.overdue |= expired or idle >= FIRST_NOTICE
        if expired:
            self.dismissals += 1
            self._idle_since = self._blocked_since = now
