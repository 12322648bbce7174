"""Tells a bad node from bad code, and both from an outage, by the job's failures so far.

One failure proves nothing. A node that fails again is only a suspect, since its rank may as well
be at fault. So the rank is moved, and only an error that stays behind is the node's. That the job
does well without the node is no proof, since the error may have passed.

Errors from outside are counted apart from the others: they say nothing about the code, and little
about the node that happens to meet them. A job that gets on is never stopped.
"""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from msgspec.structs import replace

from safelaunch_agent.model.job_history import Failure, Sign

SAME_ERRORS = 3
ANY_ERRORS = 5  # with no progress between: ranks that race to fail may each do so in their own way
ON_ONE_NODE = 3  # with progress between; without, 2 are enough
OVER_FAIR_SHARE = 4  # of a large job's failures, where a node's need not come in a row
LONGEST_OUTAGE = 900.0


class Blame(enum.Enum):
    NOBODY = "nobody"
    HUNCH = "a node, perhaps, and there is time to try another"
    SUSPECT = "a node or the code, and the next attempt must tell which"
    NODE = "a node"
    CODE = "the code or the data"
    OUTAGE = "something outside the job, which has not come back"


class Ground(enum.Enum):
    """The evidence for a finding. `cure_wording.py` has the words for each."""

    NONE = enum.auto()
    OUT_OF_SERVICE = enum.auto()
    OUT_OF_REACH = enum.auto()  # all nodes at once
    HARDWARE = enum.auto()
    SCRIPT_SAYS_STOP = enum.auto()
    ACCUSED = enum.auto()  # by the script's exit code
    ACCUSED_TOO = enum.auto()
    MOST_ACCUSED = enum.auto()
    SOME_FAIL_EARLY = enum.auto()  # before the script runs
    ALL_FAIL_EARLY = enum.auto()
    FAILS_AGAIN = enum.auto()
    FAILS_AGAIN_STUCK = enum.auto()  # with no progress between
    STAYS_WITH_NODE = enum.auto()
    SAME_ERROR = enum.auto()
    MANY_ERRORS = enum.auto()
    FROM_OUTSIDE = enum.auto()
    LONG_OUTAGE = enum.auto()


@dataclass(frozen=True)
class Finding:
    blame: Blame
    ground: Ground
    nodes: tuple[str, ...] = ()  # the guilty; for the code, those that this clears
    count: int = 0  # of the failures that it rests on
    seen_on: tuple[str, ...] = ()  # the nodes that have failed, if none is blamed
    lasted: float = 0.0  # an outage's seconds
    outages: int = 0  # attempts that errors from outside have ended since the last progress

    @property
    def lacks_progress(self) -> bool:
        """It would be wrong if the job got on unseen."""
        return self.ground in (Ground.SAME_ERROR, Ground.MANY_ERRORS, Ground.LONG_OUTAGE)


def judge(failures: Sequence[Failure]) -> Finding:
    """Of the last one."""
    last = failures[-1]
    nodes = tuple(last.nodes)
    if last.sign is Sign.SCRIPT_SAYS_STOP:
        return Finding(Blame.CODE, Ground.SCRIPT_SAYS_STOP)
    singled_out = len(nodes) == 1 or 0 < 2 * len(nodes) <= last.size
    if last.sign is Sign.HARDWARE and singled_out:
        return Finding(Blame.NODE, Ground.HARDWARE, nodes)
    stuck = _since_last_progress(failures)
    if last.sign is Sign.OUTSIDE:
        return _judge_outage(_from_outside(failures), stuck)
    failures, stuck = _own(failures), _own(stuck)
    same = list(takewhile(lambda each: each.error == last.error, reversed(failures)))
    if found := _stays_with_node(failures, stuck) or _crash_loop(stuck, same):
        return found
    if last.sign is Sign.FAILED_CHECK:
        if singled_out:
            return Finding(Blame.NODE, Ground.SOME_FAIL_EARLY, nodes)
        return Finding(Blame.CODE, Ground.ALL_FAIL_EARLY)
    if last.sign is Sign.SCRIPT_BLAMES_NODE:
        return _weigh_accusation(stuck, singled_out)
    found = _fails_again(failures, stuck, Blame.SUSPECT)
    return found or Finding(Blame.NOBODY, Ground.NONE, seen_on=nodes)


def is_on_trial(failures: Sequence[Failure], places: Mapping[str, int]) -> bool:
    """Whether the node that has failed last is found bad if it does so again, with these ranks."""
    node = _lone_node(failures[-1]) if failures else None
    if node is None or node not in places:
        return False
    again = replace(failures[-1], nodes={node: places[node]}, progressed=False)
    return judge([*failures, again]).blame is Blame.NODE


def _judge_outage(failures: Sequence[Failure], all_stuck: Sequence[Failure]) -> Finding:
    stuck = _from_outside(all_stuck)
    lasted = sum(each.elapsed for each in all_stuck[all_stuck.index(stuck[0]) + 1 :])
    if lasted >= LONGEST_OUTAGE and len(stuck) >= SAME_ERRORS:  # one timeout may take that long
        # Not sooner, since only one node may need the server, as when its cache is cold.
        node, places = _record_of_last_node(stuck)
        stays = len(places) == len(stuck) and len(set(places)) > 1
        # Of two nodes with a broken link between them, it may always be the same that finds out.
        if node and stays and not (stuck[-1].in_transport and stuck[-1].size == 2):
            return _bad_node(node, places)
        return Finding(Blame.OUTAGE, Ground.LONG_OUTAGE, count=len(stuck), lasted=lasted)
    found = _fails_again(failures, stuck, Blame.HUNCH) or Finding(Blame.NOBODY, Ground.FROM_OUTSIDE)
    return dataclasses.replace(found, outages=len(stuck))


def _from_outside(failures: Sequence[Failure]) -> Sequence[Failure]:
    return [each for each in failures if each.sign is Sign.OUTSIDE]


def _own(failures: Sequence[Failure]) -> Sequence[Failure]:
    return [each for each in failures if each.sign is not Sign.OUTSIDE]


def _weigh_accusation(stuck: Sequence[Failure], singled_out: bool) -> Finding:
    """A script that blames node after node would use up all spares and requeues."""
    nodes = tuple(stuck[-1].nodes)
    if not singled_out:
        return Finding(Blame.NOBODY, Ground.MOST_ACCUSED)
    if len(stuck) > 1 and stuck[-2].sign is Sign.SCRIPT_BLAMES_NODE:
        return Finding(Blame.SUSPECT, Ground.ACCUSED_TOO, nodes)
    return Finding(Blame.NODE, Ground.ACCUSED, nodes)


def _since_last_progress(failures: Sequence[Failure]) -> Sequence[Failure]:
    first = max((n for n, each in enumerate(failures) if each.progressed), default=0)
    return failures[first:]


def _crash_loop(stuck: Sequence[Failure], same: Sequence[Failure]) -> Finding | None:
    if (count := min(len(stuck), len(same))) >= SAME_ERRORS:
        return Finding(Blame.CODE, Ground.SAME_ERROR, _nodes_of(stuck[-count:]), count)
    if len(stuck) >= ANY_ERRORS:
        return Finding(Blame.CODE, Ground.MANY_ERRORS, _nodes_of(stuck), len(stuck))
    return None


def _stays_with_node(failures: Sequence[Failure], stuck: Sequence[Failure]) -> Finding | None:
    """With progress between, it takes two more failures, as one may be chance."""
    for window, needed in ((stuck, 1), (failures, 2)):
        node, places = _record_of_last_node(window)
        moved = sum(place != places[0] for place in places)
        said_so = all(each.sign is Sign.SCRIPT_BLAMES_NODE for each in window[-2:])
        if node and moved >= needed and len(places) - moved > needed - said_so:
            return _bad_node(node, places)
    return None


def _bad_node(node: str, places: Sequence[int]) -> Finding:
    return Finding(Blame.NODE, Ground.STAYS_WITH_NODE, (node,), len(places))


def _fails_again(
    failures: Sequence[Failure], stuck: Sequence[Failure], if_stuck: Blame
) -> Finding | None:
    for window, needed, blame, ground in (
        (stuck, 2, if_stuck, Ground.FAILS_AGAIN_STUCK),
        (failures, ON_ONE_NODE, Blame.HUNCH, Ground.FAILS_AGAIN),
    ):
        node, places = _record_of_last_node(window)
        if node and len(places) >= needed and len(set(places)) == 1:
            return Finding(blame, ground, (node,), len(places))
    return None


def _record_of_last_node(failures: Sequence[Failure]) -> tuple[str | None, list[int]]:
    """The node of the last failure, and its node rank in each failure that counts against it."""
    node = _lone_node(failures[-1])
    if node is None:
        return None, []
    own = [each for each in failures if _lone_node(each) == node]
    if len(own) * failures[-1].size < OVER_FAIR_SHARE * len(failures):
        own = list(takewhile(lambda each: _lone_node(each) == node, reversed(failures)))[::-1]
    return node, [each.nodes[node] for each in own]


def _lone_node(failure: Failure) -> str | None:
    return next(iter(failure.nodes)) if len(failure.nodes) == 1 else None


def _nodes_of(failures: Sequence[Failure]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node for each in failures for node in each.nodes))
