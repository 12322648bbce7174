"""Keeps the ranks of a node that was given up from running beside the next attempt.

While another attempt could follow a node's loss, the node runs its ranks on a lease, which the head
renews by confirming that it hears the node. When the lease ends, the node kills them, and only
after that does the head give it up. Without a lease, a node that is cut off has its usual time to
save, and so no attempt may follow its loss.

To grant that time in every job was rejected: each loss would idle all other nodes for as long.
"""

from msgspec.structs import replace

from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.phases import Phase, Stage
from safelaunch_agent.protocol.job_state import JobState
from safelaunch_agent.protocol.roster import Member

MAY_STILL_RUN = "no other attempt follows, since the ranks on that node may still be running"
MAY_BE_REPLACED = "etcd does not answer either, so the other nodes may go on under a new head"


class Fencing:
    def __init__(self, state: JobState) -> None:
        self._state = state
        self._is_lifted = False
        self._backend_heard = state.now
        self.veto: Incident | None = None  # why no attempt may follow

    def review(self) -> None:
        """Within an attempt a lease is never granted twice, so that a node's word on it holds."""
        state = self._state
        if state.phase is Phase.GATHERING:
            state.leased = self._is_lifted = False
        # No attempt follows these, and a save or an upload may take far longer than a lease.
        self._is_lifted |= state.stop_signal is not None or state.phase is Phase.SWEEPING
        state.leased = not self._is_lifted and (state.leased or self._could_outlast_a_loss())

    def begin_attempt(self) -> None:
        """A node that hears of its place hears of the lease too, so it need not say so."""
        self.review()
        for member in self._state.roster.placed:
            member.leased = self._state.leased

    def hear_backend(self) -> None:
        self._backend_heard = self._state.now

    def note_loss(self, member: Member, loss: Incident) -> None:
        state = self._state
        if not member.placement or member.killed:
            return
        if state.leased and self._may_be_replaced():
            state.kill_now = True
            self.veto = self.veto or _with_detail(loss, MAY_BE_REPLACED)
        is_over = member.stage >= Stage.CLEAR or member.refused or (state.leased and member.leased)
        if not is_over and not state.checking:  # the check writes nothing
            self.veto = self.veto or _with_detail(loss, MAY_STILL_RUN)

    def _could_outlast_a_loss(self) -> bool:
        state, job = self._state, self._state.job
        if job.recovery:  # if need be, in another allocation
            return True
        if job.agents is not None:  # any that it can do without is a spare, or is yet to be one
            return state.agents_left > job.head.min_nodes
        return state.can_replace_nodes() or state.restarts < job.max_restarts

    def _may_be_replaced(self) -> bool:
        """The head may be the one that is cut off. As long as it reaches etcd, it has no rival."""
        state, job = self._state, self._state.job
        return job.replaces_head and state.now - self._backend_heard > job.timeouts.heartbeat


def _with_detail(loss: Incident, detail: str) -> Incident:
    return replace(loss, details=(*loss.details, detail))
