"""In a job without a secret, keeps those who have no place in it from knowing or moving anything.

The head cannot tell a spare from a stranger, so it treats both alike: they may wait for a place,
and leave, and they learn the job's exit code. Messages are built anew from the few fields that this
takes, so a field that is added later stays private.
"""

from msgspec.structs import replace

from safelaunch_agent.head.job_state import JobState
from safelaunch_agent.head.membership import Membership
from safelaunch_agent.model.incidents import EXIT_BAD_INPUT, Cause, Incident, Verdict
from safelaunch_agent.model.instructions import CoordinatorInstruction, SendDirective
from safelaunch_agent.model.messages import Directive, NodeStatus
from safelaunch_agent.model.phases import Stage
from safelaunch_agent.model.wording import GIVE_SECRET, printable

MOST_SPARES = 1024  # or strangers could keep the head so busy that it gives a real node up
NOT_TOLD = "the job has no secret, so a spare is told no more"


class Outsiders:
    def __init__(self, state: JobState, membership: Membership) -> None:
        self._state = state
        self._membership = membership

    def begin_attempt(self) -> None:
        state = self._state
        if not state.attempt:  # signals that came while the job gathered count from here
            for member in state.roster.placed:
                state.signals.catch_up(member.status.signals, state.now)

    def hear(self, status: NodeStatus) -> bool:
        """Whether it was news."""
        state, roster, node = self._state, self._state.roster, status.node
        if member := roster.members.get(node.id):
            node = member.node  # as it was admitted; another node rank could win it a place
        elif node.id not in roster.departed and (why := self._no_room()):
            refusal = Incident(Cause.BAD_INPUT, node.host, f"cannot join, as {why}", EXIT_BAD_INPUT)
            self._membership.send_away(node, Verdict(refusal))
            return False
        status = NodeStatus(
            replace(node, host=printable(node.host), past_restarts=0, past_ranks_last=0.0),
            status.serial,
            status.clock,
            stage=Stage.LEAVING if status.stage is Stage.LEAVING else Stage.CLEAR,
            stop_signal=status.stop_signal,
            stopped_by_ctl=status.stopped_by_ctl,
        )
        is_news = self._membership.hear(status)
        if (verdict := state.published_verdict) and (member := roster.members.get(node.id)):
            self._membership.expel(member, verdict)  # or it could hold the head for ever
            return True
        return is_news

    def censor(self, order: CoordinatorInstruction) -> CoordinatorInstruction:
        if not isinstance(order, SendDirective) or self._state.trusts(order.node_id):
            return order
        whole = order.directive
        verdict = whole.verdict
        if verdict and self._state.conclusion:  # until the job has one, it is the outsider's own
            verdict = _outline(verdict)
        directive = Directive(
            whole.phase,
            whole.serial,
            verdict=verdict,
            pace_for=whole.pace_for,
            last_heard=whole.last_heard,
            head=whole.head,
        )
        return SendDirective(order.node_id, directive)

    def _no_room(self) -> str:
        state, agents = self._state, self._state.terms.agents
        if agents is not None:
            have_come = state.roster.size + len(state.roster.departed) >= agents
            return "all the agents that srun started for this job have come" if have_come else ""
        is_crowded = state.roster.size >= state.terms.policy.max_nodes + MOST_SPARES
        return f"the job has {MOST_SPARES} spares; for more, {GIVE_SECRET}" if is_crowded else ""


def _outline(verdict: Verdict) -> Verdict:
    if cause := verdict.root_cause:
        what, advice = f"{cause.cause.value}; {NOT_TOLD}", f"read the head's log, or {GIVE_SECRET}"
        cause = Incident(cause.cause, cause.host, what, cause.exit_code, cause.rank, advice=advice)
    return Verdict(cause, verdict.after_warning, verdict.wants_requeue)
