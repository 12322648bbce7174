"""Sums the job's state up in one directive, and repeats it to every node."""

import signal

from msgspec.structs import replace

from safelaunch_agent.diagnosis.hangs.watch import HangWatch
from safelaunch_agent.diagnosis.ranks import demands
from safelaunch_agent.model.instructions import SendDirective
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.model.messages import Directive
from safelaunch_agent.model.phases import Phase, Stage
from safelaunch_agent.protocol import stop_agreement
from safelaunch_agent.protocol.exit_clock import ExitClock
from safelaunch_agent.protocol.job_state import JobState


class Directives:
    def __init__(self, state: JobState) -> None:
        self._state = state
        self._directive = Directive(state.phase)
        self._stop_call: int | None = None
        self._sent: Directive | None = None
        self._sent_at = state.now
        self._serial = 0

    def compose(self, exit_clock: ExitClock, hang_watch: HangWatch) -> None:
        state = self._state
        statuses = state.statuses()
        if self._directive.attempt != state.attempt:
            self._stop_call = None
        everyone_started = len(statuses) == len(state.roster.placed)
        warned = signal.SIGUSR1 in state.signals or any(each.warned for each in statuses)
        stop_signal = state.stop_signal or (signal.SIGTERM if state.restart_is_planned else None)
        wants_stop = warned or stop_signal is not None
        if wants_stop and everyone_started and state.phase is not Phase.GATHERING:
            self._stop_call = self._stop_call or stop_agreement.choose_call(
                # A node whose ranks have ended, or never started, has nobody to ask.
                each.furthest_call if each.stage < Stage.REAPED else each.furthest_call or 0
                for each in statuses
            )
        may_pause = state.job.may_requeue and warned
        finishing = any(each.finishing for each in statuses)
        # They are for finished ranks, and each change in them is a message to every node.
        wanted = (demand for each in statuses for demand in each.demands) if finishing else ()
        self._directive = Directive(
            state.phase,
            attempt=state.attempt,
            script_follows=may_pause or (state.checking and state.job.check is Check.FIRST),
            barrier=min((each.barrier for each in statuses), default=0) if everyone_started else 0,
            cleared=min(each.cleared for each in statuses) if everyone_started and finishing else 0,
            finishing=finishing,
            demands=demands.merge(wanted),
            overdue=exit_clock.overdue,
            dismissals=exit_clock.dismissals,
            cut=state.cut,
            stop_signal=stop_signal,
            preemption_grace=state.preemption_grace,
            kill_now=state.kill_now,
            signals=state.signals,
            wants_stop=wants_stop,
            stop_call=self._stop_call,
            probing=state.phase is Phase.RUNNING and hang_watch.probing,
            stack_request=hang_watch.stack_request,
            verdict=state.verdict,
            pace_for=state.pace.nodes,
            leased=state.leased,
            head=state.job.head.host,
        )

    def broadcast(self) -> None:
        state = self._state
        directive = self._directive
        if directive == self._sent and state.now - self._sent_at < state.pace.interval:
            return
        self._serial += directive != self._sent
        self._sent, self._sent_at = directive, state.now
        for node_id, member in state.roster.members.items():
            heard = member.status.clock
            addressed = replace(
                directive, serial=self._serial, placement=member.placement, last_heard=heard
            )
            if node_id == state.job.head.id:  # only another head could give this node up
                verdict = directive.verdict and state.heads_verdict
                leased = directive.leased and state.job.replaces_head
                addressed = replace(addressed, verdict=verdict, leased=leased)
            state.out.append(SendDirective(node_id, addressed))
