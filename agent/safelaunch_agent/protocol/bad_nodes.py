"""Under `--recover`: which nodes the job does without, and why."""

from collections.abc import Iterable, Iterator, Mapping

from safelaunch_agent.model import job_history
from safelaunch_agent.model.incidents import Cause, Incident, Verdict
from safelaunch_agent.model.instructions import AddToHistory
from safelaunch_agent.model.job_history import NodesJudged
from safelaunch_agent.model.notices import warning
from safelaunch_agent.model.phases import Phase
from safelaunch_agent.model.wording import counted, some_of
from safelaunch_agent.protocol.job_state import JobState, RecoveryTerms
from safelaunch_agent.protocol.membership import Membership
from safelaunch_agent.protocol.roster import Member

TOGETHER = 3.0  # nodes that were last heard within this time were lost for one reason


class BadNodes:
    def __init__(self, state: JobState, terms: RecoveryTerms, membership: Membership) -> None:
        self._state = state
        self._terms = terms
        self._membership = membership
        self.reasons = job_history.bad_nodes(terms.past)  # by the node's name
        self._recorded = dict(self.reasons)
        self._came: set[str] = set()
        self._lost: list[Member] = []
        self._put_up_with: set[str] = set()

    def hear_slurm(self, unfit: Mapping[str, str]) -> None:
        """SLURM lets a job finish on a draining node, so that is left only for a better one."""
        terms = self._terms
        is_maintenance = len(unfit) > 1 and 2 * len(unfit) > len(terms.nodes)
        fit_nodes = len(set(terms.nodes) - self.reasons.keys() - unfit.keys())
        has_cure = fit_nodes >= self._state.job.head.min_nodes or not terms.no_requeue
        if has_cure and not is_maintenance:
            self.reasons |= unfit
        elif news := unfit.keys() - self._put_up_with - self.reasons.keys():
            self._put_up_with |= news
            names, why = some_of(sorted(news)), unfit[min(news)]
            self._state.say(warning(f"staying on {names} for want of better nodes: {why}"))

    def review(self) -> None:
        """Sends bad spares away at once. A bad node that has ranks ends the attempt."""
        state = self._state
        for member, loss in state.losses:
            self._note_loss(member, loss)
        state.losses.clear()
        for member in state.roster.nodes:
            node = member.node
            self._came.add(node.name)
            if member.status.unfit and not member.placement:
                self.reasons.setdefault(node.name, member.status.unfit.what)
            if node.name not in self.reasons:
                continue
            if state.phase is Phase.GATHERING or not member.placement:
                self.send_away(member)
                self._warn(member, self.reasons[node.name])
            elif state.phase is Phase.RUNNING and not _is_finishing(state):
                state.note(node, Cause.NODE_LEFT, self.reasons[node.name])
        state.absent = self.missing & self.reasons.keys()
        for name in state.absent:
            state.last_loss = state.last_loss or Incident(Cause.NODE_LOST, name, self.reasons[name])
        if not self.may_be_cut_off:
            self.record()

    @property
    def may_be_cut_off(self) -> bool:
        """A survivor would then find the head's judgements, and requeue without healthy nodes."""
        return all(each.node.name == self._terms.batch_host for each in self._in_touch())

    @property
    def missing(self) -> set[str]:
        return set(self._terms.nodes) - self._came

    def is_fit(self, member: Member) -> bool:
        node, state = member.node, self._state
        is_staying = node.id in state.roster.members and node.id not in state.leaving
        return is_staying and node.name not in self.reasons

    def send_away(self, member: Member) -> None:
        why = Incident(Cause.NODE_BROKEN, member.node.host, self.reasons[member.node.name])
        self._membership.expel(member, Verdict(why))
        self._state.last_loss = why

    def clear(self, names: Iterable[str]) -> None:
        for name in names:
            self.reasons.pop(name, None)

    def find_common_cause(self) -> Incident | None:
        """Nodes that all go at once have not each broken down."""
        state, home = self._state, self._terms.batch_host
        latest = max((each.heard for each in self._lost), default=0.0)
        together = [each for each in self._lost if each.heard >= latest - self._window]
        in_touch = list(self._in_touch())
        gone = len(together) + state.roster.size - len(in_touch)
        silent = not any(each.hung_up or each.killed for each in together)
        # A cut during the join also keeps away those that were yet to come.
        in_join = silent and all(each.status.attempt < 0 for each in together)
        gone_or_late = gone + in_join * len(self.missing - self.reasons.keys() - {home})
        if not together or gone_or_late < 2 or any(each.node.name != home for each in in_touch):
            return None
        if in_touch and not silent:
            return None
        self.clear(each.node.name for each in together)
        if gone < 2:  # the late ones may only be slow, so it is left to SLURM who is lost
            return Incident(Cause.NODE_LOST, state.job.head.host, "no other node could be reached")
        if in_touch and home:
            self.reasons[home] = "the batch host lost touch with all other nodes"
            return Incident(Cause.NODE_LOST, home, self.reasons[home])
        return Incident(Cause.NODE_LOST, state.job.head.host, "all agents were lost at once")

    def record(self) -> None:
        if self.reasons != self._recorded:
            self._recorded = dict(self.reasons)
            self._state.out.append(AddToHistory(NodesJudged(dict(self.reasons))))

    @property
    def _window(self) -> float:
        return TOGETHER + self._state.pace.slack

    def _in_touch(self) -> Iterator[Member]:
        state = self._state
        lately = state.now - min(self._window, 0.75 * state.job.timeouts.heartbeat)
        return (each for each in state.roster.nodes if not each.hung_up and each.heard > lately)

    def _note_loss(self, member: Member, loss: Incident) -> None:
        self._came.add(member.node.name)
        if loss.cause is Cause.NODE_LOST and self._state.stop_signal is None:
            self._lost.append(member)
            self.reasons.setdefault(member.node.name, loss.what)
            if self._state.phase is Phase.GATHERING or not member.placement:
                self._warn(member, loss.what)

    def _warn(self, member: Member, why: str) -> None:
        state = self._state
        spares = counted(max(state.roster.size - state.job.head.max_nodes, 0), "spare")
        text = f"going on without {member.node.name}: {why}; {spares} left"
        state.say(warning(f"{text}"))
        state.announce("failure", text, nodes=[member.node.name])


def _is_finishing(state: JobState) -> bool:
    return any(each.finishing for each in state.statuses())
