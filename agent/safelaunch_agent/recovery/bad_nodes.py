"""Which nodes a job under `--recover` does without, and why."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from safelaunch_agent.model import job_history
from safelaunch_agent.model.events import NodesUnfit
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.job_history import NodesJudged
from safelaunch_agent.model.messages import NodeStatus
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.recovery.blame import Blame, Ground
from safelaunch_agent.recovery.cure_wording import describe_ground
from safelaunch_agent.recovery.evidence import NodeRecord
from safelaunch_agent.recovery.next_step import NextStep
from safelaunch_agent.recovery.policy import Policy


class Contact(Protocol):
    """What the head last heard of a node."""

    status: NodeStatus
    heard: float
    hung_up: bool
    killed: bool


@dataclass(frozen=True)
class Contacts:
    """With all the nodes that the job still has."""

    all: Collection[Contact]
    pace: Pace
    now: float

    def names_in_touch(self) -> Iterator[str]:
        lately = self.now - min(self.pace.lost_together_within, 0.75 * self.pace.timeouts.heartbeat)
        return (e.status.node.name for e in self.all if not e.hung_up and e.heard > lately)


@dataclass(frozen=True)
class CommonLoss:
    """Nodes that all go at once have not each broken down."""

    incident: Incident
    innocent: Sequence[str]
    guilty: str = ""


class BadNodes:
    def __init__(self, policy: Policy, head: str) -> None:
        self._policy = policy
        self._head = head
        self.reasons = job_history.bad_nodes(policy.past)  # by the node's name
        self._recorded = dict(self.reasons)
        self._came: set[str] = set()
        self._lost: list[Contact] = []
        self._put_up_with: set[str] = set()
        self.is_batch_host_taken = False

    @property
    def missing(self) -> set[str]:
        return set(self._policy.nodes) - self._came

    def note_arrival(self, name: str) -> None:
        self._came.add(name)

    def blame(self, name: str, reason: str) -> None:
        self.reasons.setdefault(name, reason)

    def note_loss(self, contact: Contact, reason: str) -> None:
        self._lost.append(contact)
        self.blame(contact.status.node.name, reason)

    def hear_slurm(self, found: NodesUnfit) -> list[str]:
        """SLURM lets a job finish on a draining node, so that is left only for a better one.

        Returns those that the job stays on, unless they have been returned before.
        """
        policy, unfit = self._policy, found.reasons
        self.is_batch_host_taken |= policy.batch_host in found.taken
        is_maintenance = len(unfit) > 1 and 2 * len(unfit) > len(policy.nodes)
        fit_nodes = len(set(policy.nodes) - self.reasons.keys() - unfit.keys())
        may_requeue = found.may_requeue and policy.may_requeue
        if (fit_nodes >= policy.min_nodes or may_requeue) and not is_maintenance:
            self.reasons |= unfit
        news = unfit.keys() - self._put_up_with - self.reasons.keys()
        self._put_up_with |= news
        return sorted(news)

    def follow(self, step: NextStep, records: Sequence[NodeRecord], contacts: Contacts) -> None:
        """Takes in what has been found after an attempt."""
        finding = step.finding
        assert finding
        if finding.ground is Ground.OUT_OF_REACH:
            self.accept_common_loss(contacts)
        elif finding.blame is Blame.CODE:
            self._clear(finding.nodes)
        elif finding.blame is Blame.NODE and step.failure:
            guilty = [each for each in records if each.name in finding.nodes]
            self.reasons |= {each.name: each.breakdown for each in guilty if each.breakdown}
            for name in finding.nodes:
                self.blame(name, f"{describe_ground(finding)}; last, {step.cause}")

    def judge_shortage(self, cause: Incident, contacts: Contacts) -> Incident | None:
        """Why too few nodes are there. None if other nodes would fare no better."""
        if common := self.accept_common_loss(contacts):
            return common.incident
        if cause.cause is Cause.JOIN_TIMEOUT:
            nodes = len(self._policy.nodes)
            if 2 * len(self.missing) > nodes:
                return None
            if not self.may_be_cut_off(contacts) or nodes <= 2:  # a survivor clears itself
                missing = dict.fromkeys(sorted(self.missing), "its agent never joined")
                self.reasons = missing | self.reasons
        return cause

    def may_be_cut_off(self, contacts: Contacts) -> bool:
        """A survivor would then find the head's judgements, and requeue without healthy nodes."""
        return all(name == self._policy.batch_host for name in contacts.names_in_touch())

    def find_common_loss(self, contacts: Contacts) -> CommonLoss | None:
        home, latest = self._policy.batch_host, max((e.heard for e in self._lost), default=0.0)
        since = latest - contacts.pace.lost_together_within
        together = [each for each in self._lost if each.heard >= since]
        in_touch = list(contacts.names_in_touch())
        gone = len(together) + len(contacts.all) - len(in_touch)
        silent = not any(each.hung_up or each.killed for each in together)
        # A cut during the join also keeps away those that were yet to come.
        in_join = silent and all(each.status.attempt < 0 for each in together)
        gone_or_late = gone + in_join * len(self.missing - self.reasons.keys() - {home})
        if not together or gone_or_late < 2 or set(in_touch) - {home} or (in_touch and not silent):
            return None
        if gone < 2:  # the late ones may only be slow, so it is left to SLURM who is lost
            guilty, what = "", "no other node could be reached"
        elif in_touch and home:
            guilty, what = home, "the batch host lost touch with all other nodes"
        else:
            guilty, what = "", "all agents were lost at once"
        innocent = [each.status.node.name for each in together]
        return CommonLoss(Incident(Cause.NODE_LOST, guilty or self._head, what), innocent, guilty)

    def take_news(self) -> NodesJudged | None:
        """For the history, if it lacks anything."""
        if self.reasons == self._recorded:
            return None
        self._recorded = dict(self.reasons)
        return NodesJudged(dict(self.reasons))

    def accept_common_loss(self, contacts: Contacts) -> CommonLoss | None:
        common = self.find_common_loss(contacts) if self._lost else None
        if common:
            self._clear(common.innocent)
        if common and common.guilty:
            self.reasons[common.guilty] = common.incident.what
        return common

    def _clear(self, names: Sequence[str]) -> None:
        for name in names:
            self.reasons.pop(name, None)
