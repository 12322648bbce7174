"""Where the job stands, for all parts of the coordinator to read.

Each object here alone writes its own fields. A part that wants one changed calls a method.
"""

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from safelaunch_agent.diagnosis.failures.root_cause import root_cause
from safelaunch_agent.head.job_attempt import JobAttempt
from safelaunch_agent.head.job_signals import JobSignals
from safelaunch_agent.head.roster import Roster
from safelaunch_agent.head.terms import JobTerms
from safelaunch_agent.head.transitions import TRANSITIONS, Trigger
from safelaunch_agent.model.history import History
from safelaunch_agent.model.incidents import DEPARTURES, PLANNED, Cause, Incident, Verdict
from safelaunch_agent.model.instructions import Announce, CoordinatorInstruction
from safelaunch_agent.model.messages import NodeInfo
from safelaunch_agent.model.notices import Reminder, Say
from safelaunch_agent.model.phases import Phase
from safelaunch_agent.model.report import JobEvent, root_cause_of
from safelaunch_agent.recovery.time_limit import Deadline


class KnownIncidents:
    """Those since the last restart, in the order in which they became known."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int | None, Cause], Incident] = {}

    def __bool__(self) -> bool:
        return bool(self._known)

    @property
    def all(self) -> list[Incident]:
        return list(self._known.values())

    @property
    def root_cause(self) -> Incident | None:
        return root_cause(self.all)

    @property
    def are_planned(self) -> bool:
        """Nothing has failed first, so the ranks may save."""
        first = next((each for each in self.all if each.cause not in DEPARTURES), None)
        return first is not None and first.cause in PLANNED

    def report(self, source: str, incident: Incident) -> None:
        """`source` is the id of a node or of the head. Its later word replaces its earlier."""
        self._known[source, incident.rank, incident.cause] = incident

    def excuse(self, source: str, before: Iterable[Incident], now: Iterable[Incident]) -> None:
        """A node takes a rank's departure back once no peer has failed for it."""
        still_suspect = {each.rank for each in now}
        for each in before:
            if each.cause in DEPARTURES and each.rank not in still_suspect:
                self._known.pop((source, each.rank, each.cause), None)

    def note(self, node: NodeInfo, cause: Cause, what: str) -> Incident:
        """Of a node. The first one of each kind stands."""
        return self._known.setdefault((node.id, None, cause), Incident(cause, node.host, what))

    def sources_of(self, incident: Incident) -> set[str]:
        return {source for (source, _, _), each in self._known.items() if each is incident}


class Errand(enum.Enum):
    """No node gets the verdict before these are done. If one left, srun might end the head."""

    REQUEUE = enum.auto()
    REPORT = enum.auto()


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    awaits: Errand | None = None

    @cached_property
    def for_nodes(self) -> Verdict:
        return self.verdict.abridged()


class JobState:
    def __init__(self, terms: JobTerms, now: float) -> None:
        self.terms = terms
        self.now = now
        self.phase = Phase.GATHERING
        self.reminder = Reminder(now)  # for the wait that the present phase is
        self.roster = Roster(terms)
        self.signals = JobSignals(terms.stop_signals)
        self.deadline = Deadline(terms.policy, terms.timeouts)
        self.incidents = KnownIncidents()
        self.history = History()
        self.restarts = 0  # those that count against --max-restarts
        self.attempt: JobAttempt | None = None  # the latest
        self.conclusion: Conclusion | None = None  # once the job is FINISHED
        self._orders: list[CoordinatorInstruction] = []

    # What follows from it

    @property
    def attempt_number(self) -> int:
        return self.attempt.number if self.attempt else -1

    @property
    def checking(self) -> bool:
        return self.attempt is not None and self.attempt.checking

    @property
    def published_verdict(self) -> Verdict | None:
        end = self.conclusion
        return end.for_nodes if end and not end.awaits else None

    @property
    def restart_is_planned(self) -> bool:
        return self.phase is not Phase.GATHERING and self.incidents.are_planned

    @property
    def agents_left(self) -> float:
        """With all that were started and are yet to come; `math.inf` if any other may join."""
        agents = self.terms.agents
        return math.inf if agents is None else agents - self.roster.gone

    @property
    def is_short_for_good(self) -> bool:
        return self.agents_left < self.terms.policy.min_nodes

    @property
    def can_replace_nodes(self) -> bool:
        has_spare = self.phase is not Phase.GATHERING and self.roster.has_spares
        return self.terms.policy.is_elastic or has_spare

    def trusts(self, node_id: str) -> bool:
        """Before the first attempt there is nothing to hide, and anybody could take a place."""
        return not self.terms.is_open or not self.attempt or node_id in self.roster.ever_placed

    def awaits(self, trigger: Trigger) -> bool:
        return (self.phase, trigger) in TRANSITIONS

    # How it changes

    def advance_to(self, now: float) -> None:
        self.now = now

    def take(self, trigger: Trigger) -> None:
        self.phase = TRANSITIONS[self.phase, trigger]
        self.history.note(self.phase.value, self.now)
        self.begin_wait()

    def begin_wait(self) -> None:
        self.reminder = Reminder(self.now)

    def begin(self, attempt: JobAttempt) -> None:
        self.attempt = attempt
        self.history.begin(attempt.number)
        self.take(Trigger.ENOUGH_NODES)

    def restart(self, counts: bool) -> None:
        self.restarts += counts
        self.incidents = KnownIncidents()
        self.take(Trigger.RESTART)

    def inherit_restarts(self, count: int) -> None:
        """From under a head that was lost."""
        self.restarts = max(self.restarts, count)

    def conclude(self, verdict: Verdict, awaits: Errand | None) -> None:
        self.conclusion = Conclusion(verdict, awaits)

    # What the daemon is to do

    def order(self, instruction: CoordinatorInstruction) -> None:
        self._orders.append(instruction)

    def say(self, notice: Say | str) -> None:
        """And keep it for the report."""
        self.order(notice if isinstance(notice, Say) else Say(notice))
        self.history.note(str(notice).partition("\n")[0], self.now)

    def announce(
        self, event: str, text: str, cause: Incident | None = None, nodes: Iterable[str] = ()
    ) -> None:
        self.order(Announce(JobEvent(event, text, root_cause_of(cause), tuple(nodes))))

    def take_orders(self) -> list[CoordinatorInstruction]:
        orders, self._orders = self._orders, []
        return orders
