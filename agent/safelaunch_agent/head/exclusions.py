"""Keeps the nodes that `recovery` finds bad out of the job. Only `--recover` finds any."""

from collections.abc import Sequence

from safelaunch_agent.head.fencing import Fencing
from safelaunch_agent.head.job_state import JobState
from safelaunch_agent.head.member import Member
from safelaunch_agent.head.membership import Membership
from safelaunch_agent.head.set_up_review import with_dead_ports
from safelaunch_agent.model.events import NodesUnfit
from safelaunch_agent.model.incidents import Cause, Incident, Verdict
from safelaunch_agent.model.instructions import AddToHistory
from safelaunch_agent.model.notices import warning
from safelaunch_agent.model.phases import Phase
from safelaunch_agent.model.wording import counted, some_of
from safelaunch_agent.recovery.bad_nodes import BadNodes, Contacts
from safelaunch_agent.recovery.evidence import NodeRecord
from safelaunch_agent.recovery.next_step import Lack, NextStep

# srun gives a step up if a node fails during its launch, even with --no-kill. Its code is then that
# of the killed tasks, or the low byte of SLURM's own error, such as 233 for a node out of reach.
STEP_ABORTED = range(129, 255)


class Exclusions:
    def __init__(self, state: JobState, membership: Membership, fencing: Fencing) -> None:
        self._state = state
        self._roster = state.roster
        self._membership = membership
        self._fencing = fencing
        self._bad = BadNodes(state.terms.policy, state.terms.host)
        self._losses: list[tuple[Member, Incident]] = []  # since the last review
        self._step_failed = False

    # Evidence

    def note_loss(self, member: Member, loss: Incident) -> None:
        if self._state.terms.policy.recovers and not self._state.conclusion:
            self._losses.append((member, loss))

    def hear_slurm(self, unfit: NodesUnfit) -> None:
        if kept := self._bad.hear_slurm(unfit):
            names, why = some_of(kept), unfit.reasons[kept[0]]
            self._state.say(warning(f"staying on {names}, as no better node is available: {why}"))

    def hear_steps_end(self, exit_code: int) -> None:
        state, roster = self._state, self._roster
        if state.attempt or state.conclusion:
            return
        self._step_failed = True
        # If no agent came and SLURM did its part, what is wrong is the same on all nodes.
        lost = roster.size or roster.departed or exit_code in STEP_ABORTED
        cause = Cause.NODE_LOST if lost else Cause.BAD_INPUT
        what = f"srun exited with code {exit_code} before the job could start"
        failed = Incident(cause, state.terms.host, what, exit_code or 1)
        state.incidents.report(state.terms.id, failed)

    def review(self) -> None:
        """Sends bad spares away at once. A bad node that has ranks ends the attempt."""
        state, roster, bad = self._state, self._roster, self._bad
        if not state.terms.policy.recovers:
            return
        self._take_losses()
        for member in list(roster.members.values()):
            node, unfit = member.node, member.status.unfit
            bad.note_arrival(node.name)
            if unfit and not member.placement:
                bad.blame(node.name, unfit.what)
            if node.name not in bad.reasons:
                continue
            if self._has_no_ranks(member):
                self._send_away(member)
                self._warn(member, bad.reasons[node.name])
            elif state.phase is Phase.RUNNING and not any(e.finishing for e in roster.statuses):
                state.incidents.note(node, Cause.NODE_LEFT, bad.reasons[node.name])
        absent = bad.missing & bad.reasons.keys()
        roster.note_absent(len(absent))
        if absent and not roster.last_loss:
            roster.note_loss(Incident(Cause.NODE_LOST, min(absent), bad.reasons[min(absent)]))
        if not bad.may_be_cut_off(self._contacts()):
            self.record()

    def relieve_dead_ports(self) -> None:
        """Before an attempt, and only for a spare: the job may well run without that port."""
        roster, policy = self._roster, self._state.terms.policy
        if not policy.recovers or roster.size <= policy.max_nodes:
            return
        dead = with_dead_ports(list(roster.members.values()))
        chosen = set(roster.choose())
        for member in sorted(dead, key=chosen.__contains__)[: roster.size - policy.max_nodes]:
            self._bad.blame(member.node.name, why := f"it {dead[member]}")
            self._send_away(member)
            self._warn(member, why)
            self.record()

    # What `recovery` needs to know after an attempt

    def fit_nodes(self) -> frozenset[str]:
        return frozenset(e.node.name for e in self._roster.members.values() if self._is_fit(e))

    def losses_among(self, members: Sequence[Member]) -> dict[str, Incident]:
        nodes, reasons = (
            (each.node for each in members if not self._is_fit(each)),
            self._bad.reasons,
        )
        return {
            each.name: Incident(Cause.NODE_LOST, each.host, reasons.get(each.name, "has left"))
            for each in nodes
        }

    @property
    def is_batch_host_taken(self) -> bool:
        return self._bad.is_batch_host_taken

    def find_common_loss(self) -> Incident | None:
        common = self._bad.find_common_loss(self._contacts())
        return common.incident if common else None

    # What follows from its answer

    def follow(
        self, step: NextStep, records: Sequence[NodeRecord], members: Sequence[Member]
    ) -> None:
        if step.finding:
            self._bad.follow(step, records, self._contacts())
            for each in members:
                if each.node.id in self._roster.members and each.node.name in self._bad.reasons:
                    self._send_away(each)
        elif not step.cure.goes_on:  # the last screen names the bad nodes
            self._bad.accept_common_loss(self._contacts())
        else:  # nothing has been judged, so the next review will do
            return
        self.record()

    def explain_shortage(self, cause: Incident) -> tuple[Incident, Lack | None]:
        """For a job that cannot gather enough nodes: why, and what a requeue would bring."""
        explained = self._bad.judge_shortage(cause, self._contacts())
        if explained is None:
            return cause, None
        self.record()
        return explained, Lack.STEP if self._step_failed else Lack.SPARE

    def record(self) -> None:
        """Not while the head may be cut off: a survivor would requeue without healthy nodes."""
        if not self._fencing.awaits_slurm and (news := self._bad.take_news()):
            self._state.order(AddToHistory(news))

    def _contacts(self) -> Contacts:
        return Contacts(self._roster.members.values(), self._roster.pace, self._state.now)

    def _take_losses(self) -> None:
        losses, self._losses = self._losses, []
        for member, loss in losses:
            self._bad.note_arrival(member.node.name)
            if loss.cause is Cause.NODE_LOST and self._state.signals.stop is None:
                self._bad.note_loss(member, loss.what)
                if self._has_no_ranks(member):
                    self._warn(member, loss.what)

    def _has_no_ranks(self, member: Member) -> bool:
        return self._state.phase is Phase.GATHERING or not member.placement

    def _is_fit(self, member: Member) -> bool:
        node, roster = member.node, self._roster
        is_staying = node.id in roster.members and node.id not in roster.leaving
        return is_staying and node.name not in self._bad.reasons

    def _send_away(self, member: Member) -> None:
        why = Incident(Cause.NODE_BROKEN, member.node.host, self._bad.reasons[member.node.name])
        self._membership.expel(member, Verdict(why))
        self._roster.note_loss(why)

    def _warn(self, member: Member, why: str) -> None:
        state = self._state
        spares = counted(max(self._roster.size - state.terms.policy.max_nodes, 0), "spare")
        text = f"going on without {member.node.name}: {why}; {spares} left"
        state.say(warning(text))
        state.announce("failure", text, nodes=[member.node.name])
