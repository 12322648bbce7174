"""Decides when finished ranks have idled for too long.

There is one clock for the whole job. A clock for each rank was rejected: a thread that waits in a
collective looks blocked, though the thread that it waits for, on another node, is at work.

The sleeps that are under way when the limit comes may run out, but not those that begin later.
Otherwise a thread that sleeps in a loop would hold the job for ever.
"""

from safelaunch_agent.model.notices import FIRST_NOTICE
from safelaunch_agent.model.outlook import Hold
from safelaunch_agent.model.timeouts import LAST_MOMENT, TIME_TO_SHOW, Timeouts


class ExitClock:
    def __init__(self, timeouts: Timeouts, now: float) -> None:
        self._timeouts = timeouts
        self.overdue = False
        self.dismissals = 0
        self._idle_since = self._blocked_since = self._all_awake_at = now
        self._past_limit = False

    def advance(self, hold: Hold, asleep_for: float, now: float) -> None:
        if hold in (Hold.NOTHING, Hold.WORKING):
            self._start_over(now)
            return
        if self.dismissals:
            if_blocked, if_wakeable = LAST_MOMENT, max(self._timeouts.exit, LAST_MOMENT)
        else:
            if_blocked, if_wakeable = self._timeouts.exit, self._timeouts.wakeable_exit
        if hold is Hold.WAKEABLE:
            self._blocked_since = now
        if asleep_for and not self._past_limit:
            self._all_awake_at = now + asleep_for + TIME_TO_SHOW
        idle = now - self._idle_since
        self._past_limit = idle >= if_wakeable
        expired = now - self._blocked_since >= if_blocked
        expired |= self._past_limit and now >= self._all_awake_at
        self.overdue |= expired or idle >= FIRST_NOTICE
        if expired:
            self.dismissals += 1
            self._start_over(now)

    def _start_over(self, now: float) -> None:
        self._idle_since = self._blocked_since = self._all_awake_at = now
        self._past_limit = False
