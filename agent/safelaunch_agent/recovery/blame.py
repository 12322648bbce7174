"""Tells a bad node from bad code, and both from an outage, by the job's failures so far.

A node that alone fails twice in a row is only a suspect, since its ranks may as well be at fault.
So they are moved, and only an error that stays behind is the node's. That the job does well without
the node is no proof, since the error may have passed.

Nobody is found guilty but by failures with no progress between, so a job that gets on is never
stopped. Errors from outside are counted apart from the others, and first get time to pass.
"""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from msgspec.structs import replace

from safelaunch_agent.model.job_history import Failure, Sign

SAME_ERRORS = 3
ANY_ERRORS = 5  # ranks that race to fail may each do so in their own way
LONGEST_OUTAGE = 900.0


class Blame(enum.Enum):
    NOBODY = "nobody"
    SUSPECT = "a node, or whatever its ranks do"
    NODE = "a node"
    CODE = "the code or the data"
    CHECKPOINT = "a checkpoint that an earlier attempt has left incomplete"
    OUTAGE = "something outside the job, which has not come back"


class Ground(enum.Enum):
    """The evidence for a finding. `cure_wording.py` has the words for each."""

    NONE = enum.auto()
    OUT_OF_SERVICE = enum.auto()
    OUT_OF_REACH = enum.auto()  # all nodes at once
    HARDWARE = enum.auto()
    SCRIPT_SAYS_STOP = enum.auto()
    ACCUSED = enum.auto()  # by the script's exit code
    MOST_ACCUSED = enum.auto()
    SOME_FAIL_EARLY = enum.auto()  # before the script runs
    ALL_FAIL_EARLY = enum.auto()
    FAILS_AGAIN = enum.auto()
    FAILS_AGAIN_STUCK = enum.auto()  # once more, and the job stops unless the node is proven bad
    STAYS_WITH_NODE = enum.auto()
    SAME_ERROR = enum.auto()
    MANY_ERRORS = enum.auto()
    FROM_OUTSIDE = enum.auto()
    LONG_OUTAGE = enum.auto()
    TORN_CHECKPOINT = enum.auto()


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
    nodes, is_outage = tuple(last.nodes), last.sign is Sign.OUTSIDE
    singled_out = len(nodes) == 1 or 0 < 2 * len(nodes) <= last.size
    if last.sign is Sign.SCRIPT_SAYS_STOP:
        return Finding(Blame.CODE, Ground.SCRIPT_SAYS_STOP)
    if last.sign is Sign.HARDWARE and singled_out:
        return Finding(Blame.NODE, Ground.HARDWARE, nodes)

    all_stuck = _since_last_progress(failures)
    stuck = _of_last_kind(all_stuck)
    if is_outage and (outage := _long_outage(stuck, all_stuck)):
        # Not sooner, since one node alone may need the server, as when its cache is cold.
        is_one_nodes = len(_last_nodes_places(stuck)) == len(stuck)
        return (_bad_node(stuck) if is_one_nodes else None) or outage
    if not is_outage and (found := _bad_node(stuck) or _crash_loop(stuck)):
        return found

    if last.sign is Sign.FAILED_CHECK:
        if singled_out:
            return Finding(Blame.NODE, Ground.SOME_FAIL_EARLY, nodes)
        return Finding(Blame.CODE, Ground.ALL_FAIL_EARLY)
    if last.sign is Sign.SCRIPT_BLAMES_NODE:
        if singled_out:
            return Finding(Blame.NODE, Ground.ACCUSED, nodes)
        return Finding(Blame.NOBODY, Ground.MOST_ACCUSED)

    outages, in_a_row = len(stuck) * is_outage, len(_last_nodes_places(_of_last_kind(failures)))
    if in_a_row > 1:
        is_stuck = not is_outage and len(stuck) > 1
        ground = Ground.FAILS_AGAIN_STUCK if is_stuck else Ground.FAILS_AGAIN
        return Finding(Blame.SUSPECT, ground, nodes, in_a_row, outages=outages)
    ground = Ground.FROM_OUTSIDE if is_outage else Ground.NONE
    return Finding(Blame.NOBODY, ground, seen_on=nodes, outages=outages)


def is_on_trial(failures: Sequence[Failure], places: Mapping[str, int]) -> bool:
    """Whether the node that has failed last is found bad if it does so again, with these ranks."""
    node = _lone_node(failures[-1]) if failures else None
    if node is None or node not in places:
        return False
    again = replace(failures[-1], nodes={node: places[node]}, progressed=False)
    return judge([*failures, again]).blame is Blame.NODE


def _bad_node(stuck: Sequence[Failure]) -> Finding | None:
    last, places = stuck[-1], _last_nodes_places(stuck)
    # Of two nodes with a broken link between them, it may always be the same that finds out.
    may_be_link = last.sign is Sign.OUTSIDE and last.in_transport and last.size == 2
    if len(places) < SAME_ERRORS or len(set(places)) == 1 or may_be_link:
        return None
    return Finding(Blame.NODE, Ground.STAYS_WITH_NODE, tuple(last.nodes), len(places))


def _crash_loop(stuck: Sequence[Failure]) -> Finding | None:
    same = list(takewhile(lambda each: each.error == stuck[-1].error, reversed(stuck)))[::-1]
    if len(same) >= SAME_ERRORS:
        return Finding(Blame.CODE, Ground.SAME_ERROR, _nodes_of(same), len(same))
    if len(stuck) >= ANY_ERRORS:
        return Finding(Blame.CODE, Ground.MANY_ERRORS, _nodes_of(stuck), len(stuck))
    return None


def _long_outage(stuck: Sequence[Failure], all_stuck: Sequence[Failure]) -> Finding | None:
    lasted = sum(each.elapsed for each in all_stuck[all_stuck.index(stuck[0]) + 1 :])
    if lasted < LONGEST_OUTAGE or len(stuck) < SAME_ERRORS:  # one timeout may take that long
        return None
    return Finding(Blame.OUTAGE, Ground.LONG_OUTAGE, count=len(stuck), lasted=lasted)


def _since_last_progress(failures: Sequence[Failure]) -> Sequence[Failure]:
    first = max((n for n, each in enumerate(failures) if each.progressed), default=0)
    return failures[first:]


def _of_last_kind(failures: Sequence[Failure]) -> Sequence[Failure]:
    """Those from outside if the last one is, and otherwise the rest."""
    is_outage = failures[-1].sign is Sign.OUTSIDE
    return [each for each in failures if (each.sign is Sign.OUTSIDE) == is_outage]


def _last_nodes_places(failures: Sequence[Failure]) -> list[int]:
    """If one node alone has had the last failures: its node rank in each."""
    node = _lone_node(failures[-1])
    if node is None:
        return []
    in_a_row = takewhile(lambda each: _lone_node(each) == node, reversed(failures))
    return [each.nodes[node] for each in in_a_row]


def _lone_node(failure: Failure) -> str | None:
    return next(iter(failure.nodes)) if len(failure.nodes) == 1 else None


def _nodes_of(failures: Sequence[Failure]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node for each in failures for node in each.nodes))
