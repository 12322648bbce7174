"""Tells a bad node from bad code, by the job's failures so far.

One failure proves nothing. A node that fails again is only a suspect, since its rank may as well
be at fault. So the rank is moved: an error that follows it is the code's, and one that stays
behind is the node's.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from safelaunch_agent.model.incidents import EXIT_BAD_NODE, EXIT_DO_NOT_RESTART
from safelaunch_agent.model.job_history import Failure, Sign
from safelaunch_agent.model.wording import some_of

SAME_ERRORS = 3
ANY_ERRORS = 5  # with no progress between: ranks that race to fail may each do so in their own way
ON_ONE_NODE = 3  # with progress between; without, 2 are enough
OVER_FAIR_SHARE = 4  # of a large job's failures, where a node's need not come in a row


class Blame(enum.Enum):
    NOBODY = "nobody"
    SUSPECT = "a node, perhaps"
    NODE = "a node"
    CODE = "the code or the data"


@dataclass(frozen=True)
class Finding:
    blame: Blame
    evidence: str  # it completes "since ..."
    nodes: tuple[str, ...] = ()  # the guilty; for the code, those that this clears
    lacks_progress: bool = False  # it would be wrong if the job got on unseen


def judge(failures: Sequence[Failure]) -> Finding:
    """Of the last one."""
    last = failures[-1]
    nodes, names = tuple(last.nodes), some_of(last.nodes)
    if last.sign is Sign.SCRIPT_SAYS_STOP:
        return Finding(Blame.CODE, f"the script has exited with code {EXIT_DO_NOT_RESTART}")
    singled_out = len(nodes) == 1 or 0 < 2 * len(nodes) <= last.size
    if last.sign is Sign.HARDWARE and singled_out:
        return Finding(Blame.NODE, f"the fault lies with {names}", nodes)
    stuck = _since_last_progress(failures)
    same = list(takewhile(lambda each: each.error == last.error, reversed(failures)))
    if found := _stays_with_node(failures, stuck) or _crash_loop(stuck, same):
        return found
    if last.sign is Sign.FAILED_CHECK:
        if singled_out:
            return Finding(Blame.NODE, f"only {names} failed before the script ran", nodes)
        return Finding(Blame.CODE, "it fails before the script runs, and singles out no node")
    if last.sign is Sign.SCRIPT_BLAMES_NODE:
        return _weigh_accusation(stuck, singled_out)
    found = _follows_rank(same) or _fails_again(failures, stuck)
    return found or Finding(Blame.NOBODY, f"nothing points at {names or 'a node'}")


def _weigh_accusation(stuck: Sequence[Failure], singled_out: bool) -> Finding:
    """A script that blames node after node would use up all spares and requeues."""
    nodes = tuple(stuck[-1].nodes)
    said = f"the script has exited with code {EXIT_BAD_NODE} on"
    if not singled_out:
        return Finding(Blame.NOBODY, f"{said} most nodes, and they cannot all be bad")
    if len(stuck) > 1 and stuck[-2].sign is Sign.SCRIPT_BLAMES_NODE:
        return Finding(Blame.SUSPECT, f"{said} {some_of(nodes)} too, with no progress", nodes)
    return Finding(Blame.NODE, f"{said} {some_of(nodes)}", nodes)


def _since_last_progress(failures: Sequence[Failure]) -> Sequence[Failure]:
    first = max((n for n, each in enumerate(failures) if each.progressed), default=0)
    return failures[first:]


def _crash_loop(stuck: Sequence[Failure], same: Sequence[Failure]) -> Finding | None:
    if (count := min(len(stuck), len(same))) >= SAME_ERRORS:
        evidence = f"the same error has come {count} times, with no progress between"
        return Finding(Blame.CODE, evidence, _nodes_of(stuck[-count:]), lacks_progress=True)
    if len(stuck) >= ANY_ERRORS:
        evidence = f"{len(stuck)} attempts have failed, with no progress between"
        return Finding(Blame.CODE, evidence, _nodes_of(stuck), lacks_progress=True)
    return None


def _follows_rank(same: Sequence[Failure]) -> Finding | None:
    last = same[0]
    run = list(takewhile(lambda each: each.rank == last.rank and _lone_node(each), same))
    nodes = _nodes_of(run[::-1])
    if last.rank is None or last.from_outside or len(run) < SAME_ERRORS or len(nodes) < 2:
        return None
    where = f"whichever node had rank {last.rank} ({some_of(nodes)})"
    return Finding(Blame.CODE, f"the same error has come {len(run)} times, on {where}", nodes)


def _stays_with_node(failures: Sequence[Failure], stuck: Sequence[Failure]) -> Finding | None:
    """With progress between, it takes two more failures, as one may be chance."""
    for window, needed in ((stuck, 1), (failures, 2)):
        node, places = _record_of_last_node(window)
        moved = sum(place != places[0] for place in places)
        said_so = all(each.sign is Sign.SCRIPT_BLAMES_NODE for each in window[-2:])
        if node and moved >= needed and len(places) - moved > needed - said_so:
            evidence = f"{node} alone has failed {len(places)} times, whichever ranks it had"
            return Finding(Blame.NODE, evidence, (node,))
    return None


def _fails_again(failures: Sequence[Failure], stuck: Sequence[Failure]) -> Finding | None:
    for window, needed, how in (
        (stuck, 2, ", with no progress between"),
        (failures, ON_ONE_NODE, ""),
    ):
        node, places = _record_of_last_node(window)
        if node and len(places) >= needed and len(set(places)) == 1:
            evidence = f"{node} alone has failed {len(places)} times{how}"
            return Finding(Blame.SUSPECT, evidence, (node,))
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
