"""Ends a node's ranks: their stacks, the end of any save, one signal, a grace, SIGKILL."""

import math
import signal
from collections.abc import Callable, Sequence

from safelaunch_agent.diagnosis.ranks.probing import Prober
from safelaunch_agent.model.events import SaveSeen
from safelaunch_agent.model.instructions import NodeInstruction, SignalRank
from safelaunch_agent.model.messages import Directive
from safelaunch_agent.model.notices import Say, warning
from safelaunch_agent.model.rank_state import RankState, living
from safelaunch_agent.model.stacks import describe_stacks
from safelaunch_agent.model.timeouts import TIME_FOR_STACKS, TIME_TO_ANSWER, Timeouts
from safelaunch_agent.model.wording import numbered, some_of
from safelaunch_agent.node.saves import SaveWatch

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
        self._is_planned = False  # then nobody has sent that signal, and nothing counts down
        self._began: float | None = None
        self._term_at: float | None = None
        self.signalled = False  # all of them, but for those that are saving
        self._saves: dict[int, SaveWatch] = {}
        self._said_to_save: set[int] = set()
        self._saves_ended_at = -math.inf
        self.saving: bool | None = None  # as in `NodeStatus`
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

    def begin(self, requested: int | None, is_planned: bool, now: float) -> None:
        if self._began is None:
            self._is_planned = is_planned and requested is None
            self._began, self._requested = now, signal.SIGTERM if self._is_planned else requested
            self._prober.take_last_stacks(now, quick=not self.after_failure)

    def hear(self, seen: SaveSeen, now: float) -> None:
        if watch := self._saves.get(seen.local_rank):
            watch.hear(seen, now)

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
                if rank.local_rank not in self._dealt_with:
                    self._note_cut_save(rank)
                self.send(rank, signal.SIGKILL)

    def send(self, rank: RankState, number: int, only_if_caught: bool = False) -> None:
        rank.treatment.note_signal(number)
        self._emit(SignalRank(rank.local_rank, number, only_if_caught))

    def advance(self, directive: Directive, now: float) -> None:
        if self._began is None:
            return
        limit = self._time_left_after_term(directive) + (self._term_at or 0) - self._began
        grace = self._timeouts.grace(self._requested, directive.preemption_grace)
        grace = min(max(grace, self._timeouts.shutdown) if self._is_planned else grace, limit)
        self._signal_those_ready(directive.saving, now, until=self._began + grace)
        if self._prober.busy:
            return
        left = living(self._ranks)
        # A signal that was held back still gets a moment to work.
        grace = min(max(grace, self._saves_ended_at + TIME_TO_ANSWER - self._began), limit)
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

    def _time_left_after_term(self, directive: Directive) -> float:
        if self._term_at is None:
            return math.inf
        return self._timeouts.grace(signal.SIGTERM, directive.preemption_grace)

    def _signal_those_ready(self, job_saves: bool | None, now: float, until: float) -> None:
        """After a failure all stacks come first. But a rank that may save waits for no other's."""
        if self._killed_at is not None and self.signalled:
            return
        if self.after_failure and self._prober.busy and not self.signalled:
            return
        self.signalled |= not self._prober.busy
        self._prober.seal(now)
        for rank in living(self._ranks):
            if self._prober.awaits(rank) or rank.local_rank in self._dealt_with:
                continue
            # These are on their way out. A signal would cut their handlers short and hide the code.
            leaving = rank.barrier.exiting or rank.status or rank.departure
            if rank.treatment.failure or not leaving:
                number = self._requested or signal.SIGTERM
                if self._is_held_for_save(rank, number, job_saves, now, until):
                    continue
                will_hear = rank.stop_calls.asks and self._requested == signal.SIGTERM
                self.send(rank, number, only_if_caught=will_hear)
            self._dealt_with.add(rank.local_rank)
        self._say_who_saves(until - now)
        if not self.after_failure:
            self.saving = self._is_any_saving(now, until)

    def _is_any_saving(self, now: float, until: float) -> bool | None:
        left = (each.local_rank for each in living(self._ranks))
        watches = [self._saves.get(each) for each in left if each not in self._dealt_with]
        if any(each and each.is_saving(now, until) for each in watches):
            return True
        return None if any(not each or each.is_unknown(now) for each in watches) else False

    def _is_held_for_save(
        self, rank: RankState, number: int, job_saves: bool | None, now: float, until: float
    ) -> bool:
        """A signal from outside reaches a handler at once, as under torchrun. Ctrl-C has one."""
        if number == signal.SIGINT:
            return False
        if rank.local_rank not in self._saves:
            threads = self._prober.threads_of(rank)
            self._saves[rank.local_rank] = SaveWatch(rank, threads, number, self._emit, now)
        watch = self._saves[rank.local_rank]
        if watch.has_handler and not (self.after_failure or self._is_planned):
            return False
        may_learn = job_saves is None and now < watch.began + TIME_FOR_STACKS
        is_needed = not self.after_failure and (job_saves or may_learn)
        if now < until and (is_needed or watch.is_unknown(now) or watch.is_saving(now, until)):
            if job_saves or watch.save:
                watch.look_again()
            return True
        if watch.save or job_saves:
            self._saves_ended_at = now
        self._note_cut_save(rank)
        return False

    def _note_cut_save(self, rank: RankState) -> None:
        watch = self._saves.get(rank.local_rank)
        if watch and watch.save and watch.save.is_under_way:
            rank.treatment.note_cut_save(watch.save.files)

    def _say_who_saves(self, seconds: float) -> None:
        held = self._saves.keys() - self._dealt_with - self._said_to_save
        saves = {each: save for each in sorted(held) if (save := self._saves[each].save)}
        if saves:
            self._said_to_save |= saves.keys()
            who = numbered("rank", (self._ranks[each].rank for each in saves))
            files = some_of(dict.fromkeys(file for save in saves.values() for file in save.files))
            limit = f", for up to {seconds:.0f} s" if seconds < math.inf else ""
            what = f"to finish saving {files or 'a checkpoint'}{limit}"
            self._emit(Say(f"waiting for {who} on {self._ranks[0].host} {what}"))
