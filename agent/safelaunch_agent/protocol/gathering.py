"""Decides when enough nodes are there to start or to grow, and gives them their places."""

from msgspec.structs import replace

from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.model.messages import Placement
from safelaunch_agent.model.notices import Say
from safelaunch_agent.model.phases import Stage
from safelaunch_agent.protocol.job_state import JobState
from safelaunch_agent.recovery.restarts import NONE_CAN_COME

JOIN_ADVICE = "read the missing nodes' logs, which say what they tried; or check --nnodes"


class Gathering:
    def __init__(self, state: JobState) -> None:
        self._state = state
        self._last_call_since: float | None = None

    @property
    def in_last_call(self) -> bool:
        """The job could start or grow, but waits a little for more nodes."""
        return self._last_call_since is not None

    def is_complete(self) -> bool | Incident:
        """An incident once it is no use waiting."""
        state = self._state
        head, roster, timeouts = state.job.head, state.roster, state.job.timeouts
        if state.stop_may_come:
            return False
        if roster.size >= head.min_nodes and head.id in roster.members:
            if state.attempt >= 0 or self._last_call_is_over():
                return self._past_ranks_have_ended()
            if state.reminder.due(state.now):
                have = f"{roster.size} of up to {self._most_nodes()} nodes are here"
                limit = f"{timeouts.last_call:g} s (last_call_timeout)"
                state.out.append(Say(f"waiting for more nodes for {limit}; {have}"))
            return False
        self._last_call_since = None
        loss = state.last_loss
        if loss and state.is_short_for_good:
            return replace(loss, details=(*loss.details, NONE_CAN_COME))
        if state.attempt < 0:  # the job was never complete, so the loss may not be what it lacks
            loss = None
        if state.now - state.reminder.since >= timeouts.join:
            what = f"gave up after waiting {timeouts.join:g} s for {self._describe_missing()}"
            if loss:
                return replace(loss, details=(*loss.details, what))
            return Incident(Cause.JOIN_TIMEOUT, head.host, what, advice=JOIN_ADVICE)
        if state.reminder.due(state.now):
            why = f", after {loss}" if loss else ""
            state.out.append(Say(f"waiting for {self._describe_missing()}{why}"))
        return False

    def place_nodes(self) -> None:
        state, job = self._state, self._state.job
        self._last_call_since = state.last_loss = None
        addresses = (member.node.head_address for member in state.roster.choose())
        reached_at = next(filter(None, addresses), None)
        state.checking = job.check is not Check.NONE and not state.roster.all_checked()
        host = state.roster.choose()[0].node  # of the store
        state.roster.place(
            Placement(
                state.attempt,
                state.restarts,
                job.max_restarts,
                job.run_id,
                job.master_addr or host.address or reached_at or "127.0.0.1",
                host.store_port or job.store_port,
                head_address=reached_at,
                checking=state.checking,
                layout=state.roster.layout() if job.tells_layout else None,
            )
        )

    def consider_growing(self) -> None:
        state = self._state
        placed, spares = state.roster.placed, state.roster.spares
        ending = (each.finishing or each.stage > Stage.RUNNING for each in state.statuses())
        if not spares or len(placed) >= state.job.head.max_nodes or state.checking or any(ending):
            self._last_call_since = None
        elif self._last_call_is_over():
            state.note(spares[0].node, Cause.NODE_JOINED, "joined the job")

    def _past_ranks_have_ended(self) -> bool:
        state = self._state
        left = state.past_ranks_end - state.now
        if left > 0 and state.reminder.due(state.now):
            state.out.append(Say(f"waiting for {left:.0f} s, as ranks may run under the lost head"))
        return left <= 0

    def _most_nodes(self) -> int:
        """At its start `--recover` waits for its spares too, so that those are the last nodes."""
        state = self._state
        if state.job.recovery and state.attempt < 0:
            return len(state.job.recovery.nodes) - len(state.departed) - len(state.absent)
        return state.job.head.max_nodes

    def _describe_missing(self) -> str:
        return (
            f"{self._state.roster.describe_missing()}, listening on {self._state.job.listening_on}"
        )

    def _last_call_is_over(self) -> bool:
        state = self._state
        if self._last_call_since is None:
            self._last_call_since = state.now
        full = state.roster.size >= self._most_nodes()
        return full or state.now - self._last_call_since >= state.job.timeouts.last_call
