"""Paces the notices that keep a wait from being silent."""

FIRST_NOTICE = 10.0
LONGEST_GAP = 600.0


class Reminder:
    """Due after ten seconds, and then at gaps that double."""

    def __init__(self, now: float) -> None:
        self.since = now
        self._gap = FIRST_NOTICE
        self._next = now + self._gap

    def due(self, now: float) -> bool:
        if now < self._next:
            return False
        self._gap = min(2 * self._gap, LONGEST_GAP)
        self._next = now + self._gap
        return True
