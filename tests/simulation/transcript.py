"""Tells a simulated job as a story, without the heartbeats."""

from safelaunch_agent.model import events
from safelaunch_agent.model import instructions as do
from safelaunch_agent.model.messages import Directive, NodeStatus
from safelaunch_agent.model.rank_messages import Beat


class Transcript:
    def __init__(self):
        self.lines = []
        self._last = {}

    def add(self, now, who, verb, what):
        if isinstance(what, events.Tick | do.SendStatus | do.SendDirective | do.RenewLease):
            return
        if isinstance(what, events.RankSaid) and isinstance(what.report, Beat):
            return
        sender, text = None, _describe(what)
        if isinstance(what, NodeStatus | Directive):
            sender = what.node.id if isinstance(what, NodeStatus) else "head"
            if self._last.get((who, sender)) == text:
                return
            self._last[who, sender] = text
        self.lines.append(f"{now:7.2f}  {who:<7} {verb} {text}")

    def __str__(self):
        return "\n".join(self.lines)


def _describe(what):
    match what:
        case NodeStatus():
            incidents = "".join(f"; {each}" for each in what.incidents)
            return f"{what.node.id}: attempt {what.attempt} {what.stage.name}{incidents}"
        case Directive(verdict=verdict) | do.Exit(verdict) | do.WriteReport(verdict) if verdict:
            return f"{type(what).__name__}: {verdict.root_cause or 'success'}"
        case Directive():
            return f"{what.phase.name} of attempt {what.attempt}, barrier {what.barrier}"
        case do.StartRanks(placement):
            return f"StartRanks: attempt {placement.attempt}, from rank {placement.first_rank}"
    return str(what).partition("\n")[0][:120]
