"""Keeps the ranks of a node that was given up from running beside the next attempt.

While another attempt could follow a node's loss, the node runs its ranks on a lease, which the head
renews by confirming that it hears the node. When the lease ends, the node kills them, and only
after that does the head give it up. Without a lease, a node that is cut off has its usual time to
save, and so no attempt may follow its loss.

To grant that time in every job was rejected: each loss would idle all other nodes for as long.

The head may be the one that is cut off, and the silent node may get the job a new head: through
etcd, or by having SLURM requeue it. So the head lets ranks run only if it still reaches those.
"""

import math

from safelaunch_agent.head.job_state import JobState
from safelaunch_agent.head.member import Member
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.instructions import AskSlurm
from safelaunch_agent.model.messages import NodeInfo
from safelaunch_agent.model.phases import Phase, Stage

MAY_STILL_RUN = "no other attempt follows, since the ranks on that node may still be running"
MAY_BE_REPLACED = "etcd does not answer either, so the other nodes may go on under a new head"
CUT_OFF = "the head has lost touch with a node and with SLURM"


class Fencing:
    def __init__(self, state: JobState) -> None:
        self._state = state
        self._is_lifted = False
        self._backend_heard = state.now
        self._slurm_heard = self._slurm_needed = -math.inf
        self._is_asking_slurm = False
        self.leased = False
        self.veto: Incident | None = None  # why no attempt may follow
        self._is_replaced = False
        self.past_ranks_end = -math.inf  # of those under a head that was lost

    @property
    def awaits_slurm(self) -> bool:
        """To learn that the job has not been requeued without us."""
        return self._slurm_heard < self._slurm_needed

    @property
    def rivalry(self) -> Incident | None:
        """Another head may be about to start ranks, so ours must die now."""
        if self.awaits_slurm:
            return Incident(Cause.NODE_LOST, self._state.terms.host, CUT_OFF, from_outside=True)
        return self.veto if self._is_replaced else None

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

    def hear_slurm(self) -> None:
        self._slurm_heard, self._is_asking_slurm = self._state.now, False

    def note_silence(self, member: Member) -> None:
        """It asks early, so that the answer is in before the node is given up."""
        if self._could_requeue_unseen(member) and not self._is_asking_slurm:
            self._is_asking_slurm = True
            self._state.order(AskSlurm())

    def hear_newcomer(self, node: NodeInfo) -> None:
        self.past_ranks_end = max(self.past_ranks_end, self._state.now + node.past_ranks_last)

    def note_loss(self, member: Member, loss: Incident) -> None:
        if self._could_requeue_unseen(member):
            self.note_silence(member)
            self._slurm_needed = max(self._slurm_needed, self._missed_since(member))
        if not member.placement or member.killed:
            return
        if self.leased and self._may_be_replaced():
            self._is_replaced = True
            self.veto = self.veto or loss.adding(MAY_BE_REPLACED)
        is_over = member.stage >= Stage.CLEAR or member.refused or (self.leased and member.leased)
        if not is_over and not self._state.checking:  # the check saves nothing
            self.veto = self.veto or loss.adding(MAY_STILL_RUN)

    def _could_outlast_a_loss(self) -> bool:
        state, policy = self._state, self._state.terms.policy
        if policy.recovers:  # if need be, in another allocation
            return True
        if state.terms.agents is not None:  # any that it can do without is a spare, or will be
            return state.agents_left > policy.min_nodes
        return state.can_replace_nodes or state.restarts < policy.max_restarts

    def _could_requeue_unseen(self, member: Member) -> bool:
        """A live agent on another host does that, if SLURM too has lost ours."""
        state, policy = self._state, self._state.terms.policy
        is_over = state.signals.stop or state.phase in (Phase.SWEEPING, Phase.FINISHED)
        if not (policy.recovers and policy.may_requeue) or is_over:
            return False
        is_silent = state.now - member.heard >= state.terms.timeouts.heartbeat / 2
        may_live = not (member.refused or member.killed)
        is_elsewhere = member.node.name != policy.batch_host
        unanswered = self._slurm_heard < self._missed_since(member)
        return is_silent and may_live and is_elsewhere and unanswered

    def _missed_since(self, member: Member) -> float:
        """An answer from before then may have come before the cut."""
        return member.heard + 2 * self._state.roster.pace.interval

    def _may_be_replaced(self) -> bool:
        """The head may be the one that is cut off. As long as it reaches etcd, it has no rival."""
        state, terms = self._state, self._state.terms
        return terms.replaces_head and state.now - self._backend_heard > terms.timeouts.heartbeat
