"""Ends a node's ranks: their stacks, one signal, a grace, SIGKILL."""

import signal
from collections.abc import Callable, Sequence

from safelaunch_agent.diagnosis.ranks.probing import Prober
from safelaunch_agent.model.instructions import NodeInstruction, SignalRank
from safelaunch_agent.model.messages import Directive
from safelaunch_agent.model.notices import Say, warning
from safelaunch_agent.model.rank_state import RankState, living
from safelaunch_agent.model.stacks import describe_stacks
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.model.wording import numbered

UNKILLABLE_AFTER = 10.0
STACKS_SHOWN = 3


class Stopping:
    def __init__(
        self,
        ranks: Sequence[RankState],
        prober: Prober,
        timeouts: Timeouts,
        emit: Callable[[NodeInstruction], None],
    ) -> None:
        self._ranks = ranks
        self._prober = prober
        self._timeouts = timeouts
        self._emit = emit
        self._requested: int | None = None  # the signal that the job got; None after a failure
        self._began: float | None = None
        self._term_at: float | None = None
        self.signalled = False  # all of them
        self._dealt_with: set[int] = set()
        self._doomed = False  # the last look before SIGKILL has been asked for
        self._killed_at: float | None = None

    @property
    def begun(self) -> bool:
        return self._began is not None

    @property
    def after_failure(self) -> bool:
        return self.begun and self._requested is None

    @property
    def had_to_kill(self) -> bool:
        return self._doomed

    def begin(self, requested: int | None, now: float) -> None:
        if self._began is None:
            self._began, self._requested = now, requested
            self._prober.take_last_stacks(now, quick=requested is not None)

    def note_term(self, now: float) -> None:
        """SLURM counts down to its KILL from here, whatever began the stop."""
        if self._term_at is None:
            self._term_at = now

    def time_stopping(self, now: float) -> float:
        return 0.0 if self._began is None else now - self._began

    def kill(self, now: float) -> None:
        if self._killed_at is None:
            self._killed_at = now
            for rank in living(self._ranks):
                self.send(rank, signal.SIGKILL)

    def send(self, rank: RankState, number: int, only_if_caught: bool = False) -> None:
        rank.treatment.note_signal(number)
        self._emit(SignalRank(rank.local_rank, number, only_if_caught))

    def advance(self, directive: Directive, now: float) -> None:
        if self._began is None:
            return
        if not self.signalled:
            self._signal_those_ready(now)
        if self._prober.busy:
            return
        left = living(self._ranks)
        grace = self._timeouts.grace(self._requested, directive.preemption_grace)
        if self._term_at is not None:
            after_term = self._timeouts.grace(signal.SIGTERM, directive.preemption_grace)
            grace = min(grace, self._term_at - self._began + after_term)
        if not left:
            return
        who = f"{numbered('rank', (rank.rank for rank in left))} on {left[0].host}"
        if self._killed_at is not None:
            if now - self._killed_at >= UNKILLABLE_AFTER:
                self._emit(warning(f"{who} survived SIGKILL; the node may need a reboot"))
                for rank in left:
                    rank.give_up()
        elif now - self._began >= grace:
            if not self._doomed:
                self._doomed = True
                self._prober.take_stacks(now, fatal=True)
            if not self._prober.busy:
                stacks = describe_stacks(self._prober.stacks(only_alive=True), STACKS_SHOWN)
                self._emit(
                    Say(
                        f"killing {who}, still alive after {round(grace, 2):g} s\n{stacks}".rstrip()
                    )
                )
                self.kill(now)

    def _signal_those_ready(self, now: float) -> None:
        """After a failure all stacks come first. But a rank that may save waits for no other's."""
        if self.after_failure and self._prober.busy:
            return
        self.signalled = not self._prober.busy
        self._prober.seal(now)
        for rank in living(self._ranks):
            if self._prober.awaits(rank) or rank.local_rank in self._dealt_with:
                continue
            self._dealt_with.add(rank.local_rank)
            # These are on their way out. A signal would cut their handlers short and hide the code.
            leaving = rank.barrier.exiting or rank.status or rank.departure
            if rank.treatment.failure or not leaving:
                will_hear = rank.stop_calls.asks and self._requested == signal.SIGTERM
                self.send(rank, self._requested or signal.SIGTERM, only_if_caught=will_hear)
