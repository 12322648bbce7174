"""Takes in what the nodes say, admits them, and gives them up."""

import math
import signal

from msgspec.structs import replace

from safelaunch_agent.model.events import HungUp
from safelaunch_agent.model.incidents import EXIT_BAD_INPUT, Cause, Incident, Verdict, stop_request
from safelaunch_agent.model.instructions import SendDirective
from safelaunch_agent.model.messages import AgentKilled, Directive, NodeInfo, NodeStatus
from safelaunch_agent.model.phases import Phase, Stage
from safelaunch_agent.model.timeouts import TIME_TO_KILL
from safelaunch_agent.protocol import signals
from safelaunch_agent.protocol.fencing import Fencing
from safelaunch_agent.protocol.job_state import JobState
from safelaunch_agent.protocol.roster import Member

ONE_SIGNAL_WITHIN = 30.0  # SLURM's reaches all nodes in that time
TIME_TO_TELL = 2.0  # a node's own signal from the job's: by the others', or by SLURM's answer


class Membership:
    def __init__(self, state: JobState, fencing: Fencing) -> None:
        self._state = state
        self._fencing = fencing
        self._signalled_at: dict[str, float] = {}
        self._next_look = state.now

    def take_heartbeat(self, status: NodeStatus) -> bool:
        """The short way, for a status with nothing new. Still ranks keep until the next review."""
        state = self._state
        member = state.roster.members.get(status.node.id)
        if member is None or member.killed or status.stop_signal is not None:
            return False
        old = member.status
        if status.serial != old.serial:
            but_for_still_ranks = replace(
                status, serial=old.serial, clock=old.clock, still_ranks=old.still_ranks
            )
            if status.serial < old.serial or but_for_still_ranks != old:
                return False
        member.hear(status, state.now)
        state.someone_is_still |= bool(status.still_ranks)
        return True

    def on_status(self, status: NodeStatus) -> None:
        state = self._state
        member = state.roster.members.get(status.node.id) or self._admit(status)
        if member is None or member.killed or status.serial < member.status.serial:
            return
        if status.stage is Stage.LEAVING:  # it no longer repeats how its ranks ended
            old = member.status
            status = replace(status, still_ranks=old.still_ranks, stacks=old.stacks, ends=old.ends)
        member.hear(status, state.now)
        state.someone_is_still |= bool(status.still_ranks)
        if member.current and state.phase is not Phase.GATHERING:
            for incident in status.incidents:
                state.incidents[status.node.id, incident.rank, incident.cause] = incident
            state.cut = state.cut or status.cut
        if status.signals and (member.placement or not state.job.is_open):
            state.signals = signals.merge([state.signals, status.signals])
        if status.stop_signal is not None:
            self._on_stop_request(member, status.stop_signal)
        if status.stage is Stage.LEAVING and status.node.id in state.roster.members:
            self.expel(member, state.verdict or Verdict(self._note_loss(member, "has left")))

    def on_agent_killed(self, words: AgentKilled) -> None:
        if member := self._state.roster.members.get(words.node_id):
            member.killed, member.heard, member.hung_up = True, self._state.now, False
            loss = self._note_loss(member, "the agent was killed")
            if words.clear or member.stage >= Stage.CLEAR:
                self.expel(member, Verdict(loss))

    def on_hang_up(self, event: HungUp) -> None:
        member = self._state.roster.members.get(event.node_id)
        if member and event.refused:
            member.refused = member.hung_up  # unless it has been heard since
        elif member:
            member.hung_up, member.heard = not member.killed, self._state.now

    def on_preemption(self, grace: float) -> None:
        """It stops the whole job, even if so far one node has had the signal."""
        state, head = self._state, self._state.job.head
        if not state.preemption_grace:
            state.preemption_grace = grace
            limit = state.job.timeouts.grace(signal.SIGTERM, grace)
            time = f"{limit:g} s" if limit < math.inf else "until SLURM ends it"
            state.say(f"SLURM preempts the job; the ranks have {time} to save")
        if state.stop_signal is None:
            state.stop_signal = signal.SIGTERM
            request = stop_request(head.host, signal.SIGTERM, by_ctl=False)
            state.incidents[head.id, None, request.cause] = request

    def drop_silent_nodes(self) -> None:
        state = self._state
        if state.now < self._next_look:
            return
        self._next_look = state.now + state.pace.slack / 8
        impatient = state.stop_signal is not None or state.phase is Phase.FINISHED
        recently = state.now - state.pace.silence_limit(impatient=True)
        members = state.roster.members.values()
        for member in [each for each in members if each.heard < recently or each.refused]:
            if self._is_lost(member, impatient):
                limit = state.pace.silence_limit(impatient)
                what = (
                    "the agent is gone"
                    if member.hung_up or member.killed
                    else f"the node was silent for {limit:g} s"
                )
                self.expel(member, Verdict(self._note_loss(member, what)))

    def _is_lost(self, member: Member, impatient: bool) -> bool:
        pace, silence = self._state.pace, self._state.now - member.heard
        impatient |= member.killed  # its guard speaks for it, until SLURM kills that too
        if impatient or not self._state.leased:
            return pace.is_lost(silence, impatient or member.hung_up)
        # Another attempt may follow, so the node's ranks must be dead for certain.
        if not member.refused:
            return silence > pace.lease + TIME_TO_KILL
        # A firewall may refuse too, though not at a store's port. A live agent is back in a moment.
        return silence > TIME_TO_KILL if member.node.store_port else pace.is_lost(silence, True)

    def find_dispensable(self, cause: Incident) -> Member | None:
        """The node on which the incident lies, if the job can do without it."""
        state, head = self._state, self._state.job.head
        reporters = {key[0] for key, each in state.incidents.items() if str(each) == str(cause)}
        for member in state.roster.placed if state.roster.size > head.min_nodes else ():
            owns_rank = cause.rank is not None and cause.rank in member.snapshot().ranks
            reported = cause.rank is None and member.node.id in reporters
            if (owns_rank or reported) and member.node.id != head.id:
                return member
        return None

    def _admit(self, status: NodeStatus) -> Member | None:
        state = self._state
        node = status.node
        if node.id in state.departed:
            self._send_away(node, state.departed[node.id])
            return None
        own_job = (node.job_id, node.version) == (state.job.head.job_id, state.job.head.version)
        conflict = (
            state.roster.conflict(node)
            if own_job
            else "belongs to another job, or has another safelaunch"
        )
        if conflict:
            refusal = Incident(Cause.BAD_INPUT, node.host, conflict, EXIT_BAD_INPUT)
            if not own_job or state.attempt >= 0:
                self._send_away(node, Verdict(refusal))
                return None
            # The job cannot become complete without this node, so nobody should wait for that.
            state.incidents[node.id, None, refusal.cause] = refusal
        member = Member(status, state.now)
        state.roster.add(member)
        state.pace = state.pace.grown_to(len(state.roster.members))
        state.restarts = max(state.restarts, node.past_restarts)
        state.past_ranks_end = max(state.past_ranks_end, state.now + node.past_ranks_last)
        return member

    def _on_stop_request(self, member: Member, number: int) -> None:
        state, node = self._state, member.node
        request = stop_request(node.host, number, member.status.stopped_by_ctl)
        is_spare = not member.placement and state.phase is not Phase.GATHERING
        is_spare |= not state.trusts(node.id)
        state.leaving.add(node.id)
        if state.job.recovery:  # which finds other nodes, unless the signal is for the whole job
            can_go = state.stop_signal is None and not self._most_are_signalled(node)
        else:
            can_go = is_spare or (state.can_replace_nodes() and not state.is_short_for_good)
        if node.id != state.job.head.id and can_go:
            if member.placement and state.phase is Phase.RUNNING:
                state.note(node, Cause.NODE_LEFT, request.what)
            is_idle = member.stage >= Stage.CLEAR and not member.status.hosts_store
            if is_idle and state.stop_signal is None and not state.verdict:
                self.expel(member, Verdict(request))
        else:
            state.stop_signal = state.stop_signal or number
            state.kill_now |= member.status.kill_now
            state.incidents[node.id, None, request.cause] = request

    def _most_are_signalled(self, node: NodeInfo) -> bool:
        state, times = self._state, self._signalled_at
        if node.id in times:  # it has been counted
            return False
        times[node.id], state.stop_may_come_until = state.now, state.now + TIME_TO_TELL
        while state.now - times[oldest := next(iter(times))] > ONE_SIGNAL_WITHIN:
            del times[oldest]
        if 2 * len(times) <= state.roster.size:  # which spares half of a large job the count
            return False
        left = len(times.keys() & state.departed.keys())
        return 2 * len(times) > state.roster.size + left

    def _note_loss(self, member: Member, what: str) -> Incident:
        """A node whose ranks have all ended takes no work with it."""
        if member.stage < Stage.REAPED:
            return self._state.note(member.node, Cause.NODE_LOST, what)
        return Incident(Cause.NODE_LOST, member.node.host, what)

    def expel(self, member: Member, verdict: Verdict) -> None:
        state, why = self._state, verdict.root_cause
        state.has_news = True
        state.roster.remove(member)
        state.departed[member.node.id] = verdict
        state.leaving.discard(member.node.id)
        if why and why.cause in (Cause.NODE_LOST, Cause.SIGNAL):
            kind = Cause.NODE_LEFT if why.cause is Cause.SIGNAL else why.cause
            state.last_loss = Incident(kind, member.node.host, why.what)
            if kind is Cause.NODE_LOST:
                self._fencing.note_loss(member, state.last_loss)
            if state.job.recovery and not state.verdict:
                state.losses.append((member, state.last_loss))
        if member.status.stage is not Stage.LEAVING:  # else it has a verdict, and reads no more
            self._send_away(member.node, verdict)

    def _send_away(self, node: NodeInfo, verdict: Verdict) -> None:
        self._state.out.append(SendDirective(node.id, Directive(Phase.FINISHED, verdict=verdict)))
