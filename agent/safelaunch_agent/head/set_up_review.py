"""Has the nodes' facts judged, and warns of each flaw once. No flaw stops a job."""

from collections.abc import Sequence

from safelaunch_agent.diagnosis.set_up import names, verdicts, wording
from safelaunch_agent.diagnosis.set_up.judgement import judge
from safelaunch_agent.head.job_state import JobState
from safelaunch_agent.head.member import Member
from safelaunch_agent.model.notices import Say, warning
from safelaunch_agent.model.set_up import Flaw, FlawKind, NodeFacts

MOST_WARNINGS = 20


class SetUpReview:
    def __init__(self, state: JobState) -> None:
        self._state = state
        self.flaws: list[Flaw] = []  # of the latest attempt's nodes
        self._told: dict[tuple[FlawKind, str], set[str]] = {}  # for which hosts

    def hear(self, node_id: str, facts: NodeFacts) -> None:
        if not (member := self._state.roster.members.get(node_id)):
            return
        member.hear_facts(facts)
        is_told = any(kind is FlawKind.OVER_ETHERNET for kind, _ in self._told)
        if member.placement and facts.ethernet_rate and not is_told:
            rate, switch = str(facts.ethernet_rate), names.rdma_switch(facts)
            self._warn(Flaw(FlawKind.OVER_ETHERNET, (), (facts.host,), switch, rate))

    def begin_attempt(self, members: Sequence[Member], checking: bool) -> None:
        self.flaws = judge([each.facts for each in members if each.facts])
        for flaw in self.flaws:
            if not (checking and flaw.fails_check):  # the check itself will say that
                self._warn(flaw)

    def _warn(self, flaw: Flaw) -> None:
        key = flaw.kind, flaw.subject
        if key in self._told or len(self._told) < MOST_WARNINGS:
            told = self._told.setdefault(key, set())
            if not told.issuperset(flaw.hosts):
                told.update(flaw.hosts)
                self._state.say(warning(wording.in_full(flaw)))


def with_dead_ports(members: Sequence[Member]) -> dict[Member, str]:
    """Each with the reason."""
    known = {each: each.facts for each in members if each.facts}
    judged = list(known)
    return {
        judged[node]: wording.predicate_of(flaw)
        for flaw in judge(list(known.values()))
        if flaw.kind is FlawKind.PORT_DOWN
        for node in flaw.nodes
    }


def describe_recent_links(members: Sequence[Member], seconds: float) -> list[str]:
    troubled = (each for each in members if each.facts and each.facts.troubles)
    return verdicts.describe_links((e.snapshot(), e.status.clock - seconds) for e in troubled)


def adding_links(notice: Say, members: Sequence[Member], seconds: float) -> Say:
    return Say("\n  ".join([notice.text, *describe_recent_links(members, seconds)]), notice.level)
