"""Decides whether a job has got on since its last failure, though the script need not say so.

Steps and collectives were rejected as the measure: a script that resumes and runs into the same
bad batch makes them anew each time. What counts is what the next attempt can build on.
"""

from collections.abc import Iterable

from safelaunch_agent.model.job_history import AttemptEnded

LONG_ATTEMPT = 600.0  # where no checkpoint can be seen, one has surely been saved in this time


class Progress:
    def __init__(self, past: Iterable[AttemptEnded]) -> None:
        self.since_last_failure = False
        self._furthest_step: int | None = None
        self._sees_checkpoints = False
        for each in past:
            self.note(each.step, each.saved, trained=0.0)
            self.since_last_failure &= each.failure is None

    def note(self, step: int | None, saved: bool, trained: float) -> None:
        """Of an attempt that has ended. `step` is from `safelaunch.heartbeat()`."""
        further = step is not None and (self._furthest_step is None or step > self._furthest_step)
        if further:
            self._furthest_step = step
        self._sees_checkpoints |= saved
        blind = step is None and not self._sees_checkpoints
        self.since_last_failure |= further or saved or (blind and trained >= LONG_ATTEMPT)
