"""Decides whether a job has got on since its last failure, though the script need not say so.

Steps and collectives were rejected as the measure: a script that resumes and runs into the same
bad batch makes them anew each time. What counts is what the next attempt can build on.
"""

from collections.abc import Sequence

from safelaunch_agent.model.job_history import AttemptEnded

# In so long an attempt something has surely been saved, if perhaps where we cannot see it.
LONG_IF_BLIND, LONG_IN_ANY_CASE = 600.0, 3600.0


class Progress:
    def __init__(self, past: Sequence[AttemptEnded], knows_checkpoints: bool = False) -> None:
        self._knows_checkpoints = knows_checkpoints
        self.in_this_allocation = self.has_saved = False
        self.since_last_failure = bool(past) and past[-1].progressed
        self._furthest_step = max(
            (each.step for each in past if each.step is not None), default=None
        )
        self.sees_checkpoints = knows_checkpoints or any(each.saved for each in past)

    @property
    def is_blind(self) -> bool:
        return self._furthest_step is None and not self.sees_checkpoints

    def start_over(self) -> None:
        """A failure has been judged."""
        self.since_last_failure = False

    def note(self, step: int | None, saved: bool, trained: float, succeeded: bool = False) -> None:
        """Of an attempt that has ended. `step` is from `safelaunch.heartbeat()`."""
        further = step is not None and (self._furthest_step is None or step > self._furthest_step)
        if further:
            self._furthest_step = step
        self.sees_checkpoints |= saved
        long = LONG_IN_ANY_CASE if self.sees_checkpoints else LONG_IF_BLIND
        is_likely = further or (step is None and trained >= long)
        progressed = succeeded or saved or (is_likely and not self._knows_checkpoints)
        self.since_last_failure |= progressed
        self.in_this_allocation |= progressed
        self.has_saved |= saved
