"""Sums an attempt up for the history: who failed and how, and where its time went."""

import signal
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from safelaunch_agent.model import gpu_faults
from safelaunch_agent.model.error_kinds import GLOOS_TRANSPORT_ERRORS
from safelaunch_agent.model.incidents import (
    DEPARTURES,
    EXIT_BAD_NODE,
    EXIT_DO_NOT_RESTART,
    Cause,
    Incident,
)
from safelaunch_agent.model.job_history import AttemptEnded, Failure, Sign
from safelaunch_agent.model.node_snapshot import NodeSnapshot

OWN_FAULTS = (
    Cause.RANK_FAILED,
    Cause.OUT_OF_MEMORY,
    Cause.STORE_DIED,
    Cause.NODE_BROKEN,
    Cause.BAD_INPUT,
)
VICTIMS = (Cause.LOST_PEER, Cause.TIMED_OUT)


@dataclass(frozen=True)
class NodeRecord:
    """One node's part in the attempt."""

    name: str
    node_rank: int
    ranks: range
    incidents: Sequence[Incident]
    broken_hardware: str = ""

    @property
    def breakdown(self) -> str:
        """What proves that the node is broken; empty if nothing does."""
        proofs = (
            each.what
            for each in self.incidents
            if each.cause is Cause.NODE_BROKEN or gpu_faults.is_nodes_fault(each.gpu_fault)
        )
        return self.broken_hardware or next(proofs, "")


def failure_of(
    cause: Incident,
    nodes: Sequence[NodeRecord],
    checking: bool,
    progressed: bool,
    elapsed: float = 0.0,
) -> Failure:
    # As it was reported: the post-mortem adds where a rank last stood, which may be anywhere.
    reported = (each for node in nodes for each in node.incidents if _is_same(each, cause))
    first = next(reported, cause)
    error = _error_of(first)
    accused = set() if cause.cause in VICTIMS else {cause.rank, *cause.suspects}
    failed = [node for node in nodes if _has_failed(node, accused, error)]
    signs: Mapping[Sign, list[NodeRecord]] = {
        Sign.SCRIPT_SAYS_STOP: _exited_with(EXIT_DO_NOT_RESTART, nodes),
        Sign.HARDWARE: [node for node in nodes if node.breakdown],
        Sign.SCRIPT_BLAMES_NODE: _exited_with(EXIT_BAD_NODE, nodes),
    }
    sign = next((each for each in signs if signs[each]), None)
    places = {node.name: node.node_rank for node in (signs[sign] if sign else failed)}
    sign = sign or _sign_of(cause, checking, strikes_some=0 < len(failed) < len(nodes))
    facts = _is_in_transport(first), cause.rank, _was_killed(first)
    return Failure(error, places, len(nodes), progressed, sign, elapsed, *facts)


def _is_same(reported: Incident, cause: Incident) -> bool:
    is_of_kind = reported.cause is cause.cause or {reported.cause, cause.cause} <= {*DEPARTURES}
    return is_of_kind and (reported.host, reported.rank) == (cause.host, cause.rank)


def _is_in_transport(incident: Incident) -> bool:
    in_gloo = bool(GLOOS_TRANSPORT_ERRORS.search(incident.message))
    return in_gloo or gpu_faults.is_networks_fault(incident.gpu_fault)


def _sign_of(cause: Incident, checking: bool, strikes_some: bool) -> Sign:
    """A victim is the root cause only if no rank has failed by itself, which leaves the network."""
    if (cause.from_outside or cause.cause in VICTIMS) and not (checking and strikes_some):
        return Sign.OUTSIDE
    failed_check = checking and cause.cause is not Cause.STORE_DIED
    return Sign.FAILED_CHECK if failed_check or cause.cause is Cause.BAD_INPUT else Sign.NONE


def _exited_with(code: int, nodes: Sequence[NodeRecord]) -> list[NodeRecord]:
    return [node for node in nodes if any(each.exit_code == code for each in node.incidents)]


def _has_failed(node: NodeRecord, accused: set[int | None], error: str) -> bool:
    return not accused.isdisjoint(node.ranks) or any(
        each.cause in OWN_FAULTS or (each.cause not in VICTIMS and _error_of(each) == error)
        for each in node.incidents
    )


def _error_of(incident: Incident) -> str:
    """A key that histories store, so its spelling is fixed, and shared with no message.

    It lacks the error's text, which often holds a time, an address or a step.
    """
    if incident.cause not in (Cause.RANK_FAILED, Cause.FAILED_WHILE_STOPPING, *VICTIMS):
        kind: str = incident.cause.value
    elif incident.childs_signal:
        kind = f"a child's signal {incident.childs_signal}"
    else:
        kind = incident.exception or f"exited with code {incident.exit_code}"
    if not (incident.frames and _is_at_a_line(incident)):
        return kind
    frame = incident.frames[-1]
    return f"{kind} at {frame.file}:{frame.line} in {frame.function}"


def _is_at_a_line(incident: Incident) -> bool:
    return not _was_killed(incident) and incident.cause is not Cause.STORE_DIED


def _was_killed(incident: Incident) -> bool:
    return incident.exit_code - 128 in (signal.SIGKILL, signal.SIGTERM)


def timing_of(
    nodes: Sequence[NodeSnapshot], began: float, noticed: float | None, now: float
) -> AttemptEnded:
    """`noticed` is None after a success."""
    ends = [(node, end) for node in nodes for end in node.status.ends]
    joined = [
        node.on_heads_clock(end.moments["initialised"])
        for node, end in ends
        if "initialised" in end.moments
    ]
    stop = now if noticed is None else noticed
    never_joined = not joined and any("initialising" in end.moments for _, end in ends)
    ready = stop if never_joined else min(max(joined, default=began), stop)
    # The median, since a rank that only serves the others makes no progress in a healthy job.
    progress = [node.on_heads_clock(end.last_progress) for node, end in ends if end.last_progress]
    lost = [node.heard for node in nodes if not node.status.ends]
    last = min([statistics.median(progress or [stop]), *lost]) if noticed is not None else stop
    return AttemptEnded(
        start_up=max(ready - began, 0.0),
        detection=max(stop - max(last, ready), 0.0),
        stopping=now - stop,
        step=max((end.step for _, end in ends if end.step is not None), default=None),
    )
