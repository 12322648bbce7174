"""How long the ranks' descendants get once the ranks are gone: to finish, and then to die."""

import enum

SHORTEST_PAUSE = 5.0
TERM_GRACE = 3.0
CLEANER_GRACE = 5.0
KILL_GRACE = 5.0


class OrphanPatience:
    """The longer they have worked, the longer a pause is taken for a stall and not for the end.

    A flat `--exit-timeout` was rejected: every daemon works for a moment while it starts.
    """

    def __init__(self, exit_timeout: float, now: float) -> None:
        self._longest_pause = max(exit_timeout, SHORTEST_PAUSE)
        self._began = now
        self._until = now + SHORTEST_PAUSE

    def lasts(self, working: bool, now: float) -> bool:
        if working:
            self._until = now + min(max(now - self._began, SHORTEST_PAUSE), self._longest_pause)
        return now < self._until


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
