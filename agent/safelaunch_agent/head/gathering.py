"""Decides when enough nodes are there to start an attempt, or to grow."""

from safelaunch_agent.head.fencing import Fencing
from safelaunch_agent.head.job_state import JobState
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.notices import Say
from safelaunch_agent.model.phases import Stage
from safelaunch_agent.recovery.cure_wording import NONE_CAN_COME

JOIN_ADVICE = "read the missing nodes' logs, which say what they tried; or check --nnodes"


class Gathering:
    def __init__(self, state: JobState, fencing: Fencing) -> None:
        self._state = state
        self._roster = state.roster
        self._fencing = fencing
        self._last_call_since: float | None = None

    @property
    def in_last_call(self) -> bool:
        """The job could start or grow, but waits a little for more nodes."""
        return self._last_call_since is not None

    def end_last_call(self) -> None:
        self._last_call_since = None

    def is_complete(self) -> bool | Incident:
        """An incident once it is no use waiting."""
        state, roster, terms = self._state, self._roster, self._state.terms
        if state.signals.stop_may_come(state.now):
            return False
        lacks_own_node = terms.beside is not None and terms.beside not in roster.members
        if roster.size < terms.policy.min_nodes or lacks_own_node:
            self.end_last_call()
            return self._wait_for_missing() or False
        if not state.attempt and not self._last_call_is_over():
            have = f"{roster.size} of up to {self._most_nodes()} nodes are here"
            self._remind(
                f"more nodes for {terms.timeouts.last_call:g} s (last_call_timeout); {have}"
            )
            return False
        left = self._fencing.past_ranks_end - state.now
        if left > 0:
            self._remind(f"{left:.0f} s, as ranks may run under the lost head")
        return left <= 0

    def consider_growing(self) -> None:
        state, roster, spares = self._state, self._roster, self._roster.spares
        may_grow = spares and len(roster.placed) < state.terms.policy.max_nodes
        if not may_grow or state.checking or self._is_ending():
            self.end_last_call()
        elif self._last_call_is_over():
            state.incidents.note(spares[0].node, Cause.NODE_JOINED, "joined the job")

    def _is_ending(self) -> bool:
        return any(each.finishing or each.stage > Stage.RUNNING for each in self._roster.statuses)

    def _wait_for_missing(self) -> Incident | None:
        state, limit, loss = self._state, self._state.terms.timeouts.join, self._roster.last_loss
        if loss and state.is_short_for_good:
            return loss.adding(NONE_CAN_COME)
        if not state.attempt:  # the job was never complete, so the loss may not be what it lacks
            loss = None
        if state.now - state.reminder.since >= limit:
            what = f"gave up after waiting {limit:g} s for {self._describe_missing()}"
            timeout = Incident(Cause.JOIN_TIMEOUT, state.terms.host, what, advice=JOIN_ADVICE)
            return loss.adding(what) if loss else timeout
        if state.reminder.due(state.now):
            why = f", after {loss}" if loss else ""
            state.order(Say(f"waiting for {self._describe_missing()}{why}"))
        return None

    def _remind(self, awaited: str) -> None:
        if self._state.reminder.due(self._state.now):
            self._state.order(Say(f"waiting for {awaited}"))

    def _describe_missing(self) -> str:
        return f"{self._roster.describe_missing()}, listening on {self._state.terms.listening_on}"

    def _most_nodes(self) -> int:
        """A job that knows its spares first waits for them too, so that they are the last nodes."""
        policy, roster = self._state.terms.policy, self._roster
        if policy.nodes and not self._state.attempt:
            return len(policy.nodes) - len(roster.departed) - roster.absent
        return policy.max_nodes

    def _last_call_is_over(self) -> bool:
        state = self._state
        if self._last_call_since is None:
            self._last_call_since = state.now
        full = self._roster.size >= self._most_nodes()
        return full or state.now - self._last_call_since >= state.terms.timeouts.last_call
