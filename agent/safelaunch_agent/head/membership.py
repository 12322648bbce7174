"""Takes in what the nodes say, admits them, and gives them up."""

from collections.abc import Callable

from msgspec.structs import replace

from safelaunch_agent.head.fencing import Fencing
from safelaunch_agent.head.job_state import JobState
from safelaunch_agent.head.member import Member
from safelaunch_agent.model.events import HungUp
from safelaunch_agent.model.incidents import EXIT_BAD_INPUT, Cause, Incident, Verdict, stop_request
from safelaunch_agent.model.instructions import SendDirective
from safelaunch_agent.model.messages import AgentKilled, Directive, NodeInfo, NodeStatus
from safelaunch_agent.model.phases import Phase, Stage
from safelaunch_agent.model.timeouts import TIME_TO_KILL
from safelaunch_agent.model.version import PROTOCOL_VERSION


class Membership:
    def __init__(
        self, state: JobState, fencing: Fencing, on_loss: Callable[[Member, Incident], None]
    ) -> None:
        self._state = state
        self._roster = state.roster
        self._fencing = fencing
        self._on_loss = on_loss
        self._next_look = state.now

    def hear(self, status: NodeStatus) -> bool:
        """Whether it was news, and no mere heartbeat."""
        member = self._roster.members.get(status.node.id)
        if member and _is_heartbeat(status, member):
            self._record(member, status)
            return False
        member = member or self._admit(status)
        if member and not member.killed and status.serial >= member.status.serial:
            self._hear_news(member, status)
        return True

    def hear_guard(self, words: AgentKilled) -> None:
        if member := self._roster.members.get(words.node_id):
            member.hear_guard(self._state.now)
            loss = self._note_loss(member, "the agent was killed")
            if words.clear or member.stage >= Stage.CLEAR:
                self.expel(member, Verdict(loss))

    def hear_hang_up(self, event: HungUp) -> None:
        member = self._roster.members.get(event.node_id)
        if member and event.refused:
            member.hear_refusal()
        elif member:
            member.hear_hang_up(self._state.now)

    def drop_silent_nodes(self) -> bool:
        """Whether there were any."""
        state, roster, pace = self._state, self._roster, self._roster.pace
        if state.now < self._next_look:
            return False
        self._next_look, size = state.now + pace.between_looks_for_silence, roster.size
        impatient = state.signals.stop is not None or state.phase is Phase.FINISHED
        recently = state.now - pace.silence_limit(impatient=True)
        members = roster.members.values()
        for member in [each for each in members if each.heard < recently or each.refused]:
            self._fencing.note_silence(member)
            if self._is_lost(member, impatient):
                what = (
                    "the agent is gone"
                    if member.hung_up or member.killed
                    else f"the node was silent for {pace.silence_limit(impatient):g} s"
                )
                self.expel(member, Verdict(self._note_loss(member, what)))
        return roster.size < size

    def expel(self, member: Member, verdict: Verdict) -> None:
        why = verdict.root_cause
        self._roster.remove(member, verdict)
        if why and why.cause is Cause.SIGNAL:
            self._roster.note_loss(loss := Incident(Cause.NODE_LEFT, member.node.host, why.what))
            self._on_loss(member, loss)
        elif why and why.cause is Cause.NODE_LOST:
            self._roster.note_loss(loss := Incident(Cause.NODE_LOST, member.node.host, why.what))
            self._fencing.note_loss(member, loss)
            self._on_loss(member, loss)
        if member.status.stage is not Stage.LEAVING:  # else it has a verdict, and reads no more
            self.send_away(member.node, verdict)

    def send_away(self, node: NodeInfo, verdict: Verdict) -> None:
        self._state.order(SendDirective(node.id, Directive(Phase.FINISHED, verdict=verdict)))

    def _record(self, member: Member, status: NodeStatus) -> None:
        member.hear(status, self._state.now)
        if attempt := self._state.attempt:
            attempt.hear(member)

    def _hear_news(self, member: Member, status: NodeStatus) -> None:
        state, old = self._state, member.status
        if status.stage is Stage.LEAVING:  # it no longer repeats how its ranks ended
            status = replace(status, still_ranks=old.still_ranks, stacks=old.stacks, ends=old.ends)
        self._record(member, status)
        if member.current and state.phase is not Phase.GATHERING:
            for incident in status.incidents:
                state.incidents.report(status.node.id, incident)
        if member.current and state.phase is Phase.RUNNING:
            state.incidents.excuse(status.node.id, old.incidents, status.incidents)
        if member.placement or not state.terms.is_open:
            state.signals.catch_up(status.signals, state.now)
        if status.stop_signal is not None:
            self._hear_stop_signal(member, status.stop_signal)
        if status.stage is Stage.LEAVING and status.node.id in self._roster.members:
            verdict = state.conclusion and state.conclusion.for_nodes
            self.expel(member, verdict or Verdict(self._note_loss(member, "has left")))

    def _admit(self, status: NodeStatus) -> Member | None:
        state, roster, node = self._state, self._roster, status.node
        if node.id in roster.departed:
            self.send_away(node, roster.departed[node.id])
            return None
        own_job = (node.job_id, node.version) == (state.terms.name, PROTOCOL_VERSION)
        foreign = "belongs to another job, or has another safelaunch"
        if conflict := roster.conflict(node) if own_job else foreign:
            refusal = Incident(Cause.BAD_INPUT, node.host, conflict, EXIT_BAD_INPUT)
            if not own_job or state.attempt:
                self.send_away(node, Verdict(refusal))
                return None
            # The job cannot become complete without this node, so nobody should wait for that.
            state.incidents.report(node.id, refusal)
        roster.add(member := Member(status, state.now))
        state.inherit_restarts(node.past_restarts)
        self._fencing.hear_newcomer(node)
        return member

    def _hear_stop_signal(self, member: Member, number: int) -> None:
        state, node = self._state, member.node
        request = stop_request(node.host, number, member.status.stopped_by_ctl)
        self._roster.note_leaving(member)
        if self._stops_job(member):
            state.signals.stop_job(number, member.status.kill_now)
            state.incidents.report(node.id, request)
            return
        if member.placement and state.phase is Phase.RUNNING:
            state.incidents.note(node, Cause.NODE_LEFT, request.what)
        is_idle = member.stage >= Stage.CLEAR and not member.status.hosts_store
        if is_idle and state.signals.stop is None and not state.conclusion:
            self.expel(member, Verdict(request))

    def _stops_job(self, member: Member) -> bool:
        """Counts the node's stop signal. False if the node can leave alone."""
        state, signals, node_id = self._state, self._state.signals, member.node.id
        if node_id == state.terms.beside:
            return True
        if state.terms.policy.recovers:  # it finds other nodes, unless the signal is the job's
            return signals.stop is not None or signals.count_stop(node_id, self._roster, state.now)
        is_spare = not member.placement and state.phase is not Phase.GATHERING
        can_be_replaced = state.can_replace_nodes and not state.is_short_for_good
        return not (is_spare or can_be_replaced) and state.trusts(node_id)

    def _is_lost(self, member: Member, impatient: bool) -> bool:
        pace, silence = self._roster.pace, self._state.now - member.heard
        impatient |= member.killed  # its guard speaks for it, until SLURM kills that too
        if impatient or not self._fencing.leased:
            return pace.is_lost(silence, impatient or member.hung_up)
        # Another attempt may follow, so the node's ranks must be dead for certain.
        if not member.refused:
            return silence > pace.lease + TIME_TO_KILL
        # Its port refuses. A store's port must be open to all nodes, so there that proves death.
        # At any other a firewall may refuse too, and a live agent gets time to connect again.
        return silence > TIME_TO_KILL if member.node.store_port else pace.is_lost(silence, True)

    def _note_loss(self, member: Member, what: str) -> Incident:
        """A node whose ranks have all ended takes no work with it."""
        if member.stage < Stage.REAPED:
            return self._state.incidents.note(member.node, Cause.NODE_LOST, what)
        return Incident(Cause.NODE_LOST, member.node.host, what)


def _is_heartbeat(status: NodeStatus, member: Member) -> bool:
    """A change in its still ranks is no news either, as it keeps until the next review."""
    old = member.status
    if member.killed or status.stop_signal is not None or status.serial < old.serial:
        return False
    if status.serial == old.serial:
        return True
    return replace(status, serial=old.serial, clock=old.clock, still_ranks=old.still_ranks) == old
