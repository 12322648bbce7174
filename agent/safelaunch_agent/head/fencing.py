"""Keeps the ranks of a node that was given up from running beside the next attempt.

While another attempt could follow a node's loss, the node runs its ranks on a lease, which the head
renews by confirming that it hears the node. When the lease ends, the node kills them, and only
after that does the head give it up. Without a lease, a node that is cut off has its usual time to
save, and so no attempt may follow its loss.

To grant that time in every job was rejected: each loss would idle all other nodes for as long.
"""

import math

from safelaunch_agent.head.job_state import JobState
from safelaunch_agent.head.member import Member
from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.messages import NodeInfo
from safelaunch_agent.model.phases import Phase, Stage

MAY_STILL_RUN = "no other attempt follows, since the ranks on that node may still be running"
MAY_BE_REPLACED = "etcd does not answer either, so the other nodes may go on under a new head"


class Fencing:
    def __init__(self, state: JobState) -> None:
        self._state = state
        self._is_lifted = False
        self._backend_heard = state.now
        self.leased = False
        self.veto: Incident | None = None  # why no attempt may follow
        self.has_rival = False  # another head may be about to start ranks, so ours must die now
        self.past_ranks_end = -math.inf  # of those under a head that was lost

    def review(self) -> None:
        """Within an attempt a lease is never granted twice, so that a node's word on it holds."""
        state = self._state
        if state.phase is Phase.GATHERING:
            self.leased = self._is_lifted = False
        # No attempt follows these, and a save or an upload may take far longer than a lease.
        self._is_lifted |= state.signals.stop is not None or state.phase is Phase.SWEEPING
        self.leased = not self._is_lifted and (self.leased or self._could_outlast_a_loss())

    def begin_attempt(self) -> None:
        self.review()
        for member in self._state.roster.placed:
            member.assume_lease(self.leased)

    def hear_backend(self) -> None:
        self._backend_heard = self._state.now

    def hear_newcomer(self, node: NodeInfo) -> None:
        self.past_ranks_end = max(self.past_ranks_end, self._state.now + node.past_ranks_last)

    def note_loss(self, member: Member, loss: Incident) -> None:
        if not member.placement or member.killed:
            return
        if self.leased and self._may_be_replaced():
            self.has_rival = True
            self.veto = self.veto or loss.adding(MAY_BE_REPLACED)
        is_over = member.stage >= Stage.CLEAR or member.refused or (self.leased and member.leased)
        if not is_over and not self._state.checking:  # the check writes nothing
            self.veto = self.veto or loss.adding(MAY_STILL_RUN)

    def _could_outlast_a_loss(self) -> bool:
        state, policy = self._state, self._state.terms.policy
        if policy.recovers:  # if need be, in another allocation
            return True
        if state.terms.agents is not None:  # any that it can do without is a spare, or will be
            return state.agents_left > policy.min_nodes
        return state.can_replace_nodes or state.restarts < policy.max_restarts

    def _may_be_replaced(self) -> bool:
        """The head may be the one that is cut off. As long as it reaches etcd, it has no rival."""
        state, terms = self._state, self._state.terms
        return terms.replaces_head and state.now - self._backend_heard > terms.timeouts.heartbeat
