"""Sums the job's state up in one directive, and repeats it to every node."""

import signal

from msgspec.structs import replace

from safelaunch_agent.diagnosis.ranks import demands
from safelaunch_agent.head.fencing import Fencing
from safelaunch_agent.head.job_attempt import JobAttempt
from safelaunch_agent.head.job_state import JobState
from safelaunch_agent.model.instructions import SendDirective
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.model.messages import Directive
from safelaunch_agent.model.phases import Phase, Stage


class Directives:
    def __init__(self, state: JobState, fencing: Fencing) -> None:
        self._state = state
        self._fencing = fencing
        self._directive = Directive(state.phase)
        self._sent: Directive | None = None
        self._sent_at = state.now
        self._serial = 0

    def compose(self) -> None:
        state, signals = self._state, self._state.signals
        is_ours = state.phase is Phase.STOPPING and signals.stop is None
        is_too_late = is_ours and state.deadline.is_last_moment(state.now)
        directive = Directive(
            state.phase,
            stop_signal=signals.stop,
            is_planned=state.restart_is_planned,
            warning=state.deadline.warning,
            preemption_grace=signals.preemption_grace,
            kill_now=signals.kill_now or is_too_late or self._fencing.rivalry is not None,
            signals=signals.for_ranks,
            verdict=state.published_verdict,
            pace_for=state.roster.pace.nodes,
            leased=self._fencing.leased,
            head=state.terms.host,
        )
        self._directive = self._for_ranks(directive, state.attempt) if state.attempt else directive

    def _for_ranks(self, directive: Directive, attempt: JobAttempt) -> Directive:
        state, policy, statuses = self._state, self._state.terms.policy, self._state.roster.statuses
        all_started = len(statuses) == len(state.roster.placed)
        warned = signal.SIGUSR1 in directive.signals or any(each.warned for each in statuses)
        warned |= directive.warning is not None
        wants_stop = warned or directive.is_planned or directive.stop_signal is not None
        if wants_stop and all_started and state.phase is not Phase.GATHERING:
            attempt.agree_on_stop(statuses)
        may_pause = policy.settles_requeue and warned
        finishing = any(each.finishing for each in statuses)
        asks_who_lags = all_started and any(each.asks_who_lags for each in statuses)
        # They are for finished ranks, and each change in them is a message to every node.
        wanted = (demand for each in statuses for demand in each.demands) if finishing else ()
        return replace(
            directive,
            attempt=attempt.number,
            succeeded=state.phase in (Phase.SWEEPING, Phase.CLOSING) and attempt.stop is None,
            script_follows=may_pause or (attempt.checking and policy.check is Check.FIRST),
            barrier=min((each.barrier for each in statuses), default=0) if all_started else 0,
            cleared=min(each.cleared for each in statuses) if asks_who_lags else 0,
            asks_who_lags=asks_who_lags,
            finishing=finishing,
            demands=demands.merge(wanted),
            overdue=attempt.exit_clock.overdue,
            dismissals=attempt.exit_clock.dismissals,
            cut=attempt.cut,
            saving=self._is_any_saving() if state.phase is Phase.STOPPING else None,
            wants_stop=wants_stop,
            stop_call=attempt.stop_call,
            probing=state.phase is Phase.RUNNING and attempt.hang_watch.probing,
            stack_request=attempt.hang_watch.stack_request,
        )

    def _is_any_saving(self) -> bool | None:
        """After a failure no node says, and none asks."""
        state = self._state
        if not (state.signals.stop or state.restart_is_planned):
            return None
        running = (each for each in state.roster.placed if each.stage < Stage.REAPED)
        answers = {each.current.saving if each.current else None for each in running}
        return True if True in answers else None if None in answers else False

    def broadcast(self) -> None:
        state, directive = self._state, self._directive
        if directive == self._sent and state.now - self._sent_at < state.roster.pace.interval:
            return
        self._serial += directive != self._sent
        self._sent, self._sent_at = directive, state.now
        for node_id, member in state.roster.members.items():
            heard = member.status.clock
            addressed = replace(
                directive, serial=self._serial, placement=member.placement, last_heard=heard
            )
            if node_id == state.terms.beside and not state.terms.replaces_head:
                addressed = replace(addressed, leased=False)  # only another head could give it up
            state.order(SendDirective(node_id, addressed))
