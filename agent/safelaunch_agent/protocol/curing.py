"""Under `--recover`: carries out the cure for a finding, and says what is done and why."""

from collections.abc import Sequence

from msgspec.structs import replace

from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.job_history import Failure, Sign
from safelaunch_agent.model.wording import counted, some_of
from safelaunch_agent.protocol.bad_nodes import BadNodes
from safelaunch_agent.protocol.job_state import JobState
from safelaunch_agent.protocol.pause import Pause
from safelaunch_agent.protocol.roster import Member
from safelaunch_agent.recovery import cures
from safelaunch_agent.recovery.blame import Blame, Finding
from safelaunch_agent.recovery.cures import Cure
from safelaunch_agent.recovery.restarts import Restart


class Curing:
    def __init__(self, state: JobState, bad_nodes: BadNodes, no_requeue: str) -> None:
        self._state = state
        self._bad_nodes = bad_nodes
        self._no_requeue = no_requeue
        self.pause = Pause(state, may_requeue=not no_requeue)
        self.wants_requeue = False

    def carry_out(
        self,
        attempt: int,
        cause: Incident,
        finding: Finding,
        nodes: Sequence[Member],
        failure: Failure | None,
    ) -> tuple[Restart | Incident, str]:
        """What follows, and the cure in words. A lost node comes without a `failure`."""
        state, bad = self._state, self._bad_nodes
        cure = cures.choose(finding.blame, self._means(finding, len(nodes)))
        if finding.blame is Blame.CODE:
            bad.clear(finding.nodes)
        elif failure and finding.blame is Blame.NODE:
            for name in finding.nodes:
                bad.reasons.setdefault(name, f"{finding.evidence}; last, {cause}")
        for member in nodes:
            if member.node.id in state.roster.members and member.node.name in bad.reasons:
                bad.send_away(member)

        if cure is Cure.STOP:
            text = self._why_it_stops(cause, finding, failure)
        else:
            text = f"{self._act(cure, finding, nodes)}, since {finding.evidence}"
        if cure in (Cure.STOP, Cure.REQUEUE):
            self.wants_requeue = cure is Cure.REQUEUE
            state.announce("failure", f"{cause}; {text}", cause)
            return replace(cause, details=(*cause.details, text)), text
        counts = finding.blame is not Blame.NODE
        text += f" (restart {state.restarts + 1} of {state.job.max_restarts})" * counts
        if seconds := cures.pause_after(finding.outages):
            self.pause.begin(seconds, cause)
            text += f"; the next attempt starts in {seconds:g} s"
        state.say(f"attempt {attempt} failed: {cause.in_full()}")
        state.announce("failure", f"{cause}; {text}", cause)
        if cure in (Cure.SWAP, Cure.SHRINK):
            state.announce("swap", text, cause, finding.nodes)
        return Restart(text, counts), text

    def for_want_of_nodes(self, lacking: str = "spare") -> str:
        self.wants_requeue = not self._no_requeue
        if self._no_requeue:
            return f"stopping, since no {lacking} is left and {self._no_requeue}"
        return f"requeueing for want of a {lacking}"

    def for_want_of_time(self) -> str:
        self.wants_requeue = True
        return "requeueing, since the time limit is near"

    def _means(self, finding: Finding, size: int) -> cures.Means:
        state = self._state
        fit = [
            each
            for each in state.roster.nodes
            if self._bad_nodes.is_fit(each) and each.node.name not in finding.nodes
        ]
        all_are_out_of_reach = finding.blame is Blame.NODE and not finding.nodes
        return cures.Means(
            size,
            state.job.head.min_nodes,
            0 if all_are_out_of_reach else len(fit),
            restarts_left=state.restarts < state.job.max_restarts,
            can_requeue=not self._no_requeue,
        )

    def _act(self, cure: Cure, finding: Finding, nodes: Sequence[Member]) -> str:
        """Says what is done. The roster itself puts spares into the gaps."""
        roster, names = self._state.roster, some_of(finding.nodes)
        suspect = next((each for each in nodes if each.node.name in finding.nodes), None)
        if suspect and cure is Cure.TRY_SPARE:
            roster.relieve(suspect)
        newcomers = [each.node.name for each in roster.choose() if not each.placement]
        swap = f"swapping {some_of(newcomers)} in for {names}"
        match cure:
            case Cure.EXCHANGE if suspect:
                return f"exchanging the ranks of {names} and {roster.exchange(suspect).node.name}"
            case Cure.TRY_SPARE:
                return f"trying {some_of(newcomers)} in place of {names}"
            case Cure.SWAP:
                return swap
            case Cure.SHRINK:
                shrink = f"going on with {counted(roster.size, 'node')} for want of a spare"
                return f"{swap}, and {shrink}" if newcomers else shrink
            case Cure.REQUEUE:
                return self.for_want_of_nodes()
        return "restarting in place"

    def _why_it_stops(self, cause: Incident, finding: Finding, failure: Failure | None) -> str:
        if finding.blame is Blame.NODE:
            return self.for_want_of_nodes()
        if finding.blame not in (Blame.CODE, Blame.OUTAGE):
            return f"stopping, since --max-restarts is {self._state.job.max_restarts}"
        # A failed check, or the store's death, is not the script's doing.
        is_unsigned = failure and failure.sign in (Sign.NONE, Sign.SCRIPT_BLAMES_NODE)
        if not is_unsigned or cause.cause is Cause.STORE_DIED:
            return f"stopping, since {finding.evidence}"
        return f"stopping: it is the code or the data, since {finding.evidence}"
