"""How long the descendants of a successful job may idle before they are ended."""

SHORTEST_PAUSE = 5.0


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
