"""Decides whether a job has got on since its last failure, though the script need not say so.

Steps and collectives were rejected as the measure: a script that resumes and runs into the same
bad batch makes them anew each time. What counts is what the next attempt can build on.
"""

from collections.abc import Sequence

from safelaunch_agent.model.job_history import AttemptEnded

# In so long an attempt something has surely been saved, if perhaps where we cannot see it.
LONG_IF_BLIND, LONG_IN_ANY_CASE = 600.0, 3600.0


class Progress:
    def __init__(self, past: Sequence[AttemptEnded]) -> None:
        self.since_last_failure = bool(past) and past[-1].progressed
        self._furthest_step = max(
            (each.step for each in past if each.step is not None), default=None
        )
        self._sees_checkpoints = any(each.saved for each in past)

    @property
    def is_blind(self) -> bool:
        return self._furthest_step is None and not self._sees_checkpoints

    def start_over(self) -> None:
        """A failure has been judged."""
        self.since_last_failure = False

    def note(self, step: int | None, saved: bool, trained: float, succeeded: bool = False) -> None:
        """Of an attempt that has ended. `step` is from `safelaunch.heartbeat()`."""
        further = step is not None and (self._furthest_step is None or step > self._furthest_step)
        if further:
            self._furthest_step = step
        self._sees_checkpoints |= saved
        long = LONG_IN_ANY_CASE if self._sees_checkpoints else LONG_IF_BLIND
        self.since_last_failure |= (
            succeeded or further or saved or (step is None and trained >= long)
        )
