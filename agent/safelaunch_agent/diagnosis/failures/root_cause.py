"""Picks the one incident that explains the others."""

from collections.abc import Sequence

from msgspec.structs import replace

from safelaunch_agent.model.incidents import DEPARTURES, Cause, Incident
from safelaunch_agent.model.wording import NOBODY_SINGLED_OUT, some_of

# These follow from something else, so any other cause goes first, and then they in this order.
CONSEQUENCES = [Cause.TIMED_OUT, *DEPARTURES, Cause.FAILED_WHILE_STOPPING, Cause.LOST_PEER]


def root_cause(incidents: Sequence[Incident]) -> Incident | None:
    """By kind first, and by order of arrival only within a kind: victims often exit sooner."""
    failures = [each for each in incidents if each.cause not in DEPARTURES]
    if not failures:
        return None
    first = min(incidents, key=_remoteness)
    if first.cause is Cause.MAY_HAVE_LEFT_EARLY:
        first = _one_of([each for each in incidents if each.cause is first.cause])
    if first.cause in DEPARTURES:
        return replace(first, cause=Cause.LEFT_EARLY, exit_code=failures[0].exit_code)
    # SLURM may signal the ranks a moment before their agents, and one agent before the others.
    same_signal = (
        each
        for each in incidents
        if each.cause is Cause.SIGNAL
        and (each.exit_code == first.exit_code or first.cause is Cause.NODE_LEFT)
    )
    return next(same_signal, first)


def _one_of(departures: list[Incident]) -> Incident:
    first = departures[0]
    if len(departures) == 1:
        return first
    return replace(
        first,
        host=some_of(dict.fromkeys(each.host for each in departures)),
        what=f"one of them {first.what}; {NOBODY_SINGLED_OUT}",
        rank=None,
        suspects=tuple(sorted(each.rank for each in departures if each.rank is not None)),
    )


def _remoteness(incident: Incident) -> int:
    return CONSEQUENCES.index(incident.cause) if incident.cause in CONSEQUENCES else -1
