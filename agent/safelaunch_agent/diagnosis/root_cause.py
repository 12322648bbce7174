"""Picks the one incident that explains the others."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from safelaunch_agent.protocol.incidents import Cause, Incident

# These follow from something else, so any other cause goes first, and then they in this order.
CONSEQUENCES = [Cause.LEFT_EARLY, Cause.FAILED_WHILE_STOPPING, Cause.LOST_PEER]

LOST_PEER_ERRORS = re.compile(
    r"gloo/transport.*(Connection closed by|Connection reset by|Read error|Broken pipe|writev)"
    r"|DistNetworkError|ncclRemoteError|remote process exited",
    re.DOTALL,
)


def means_lost_peer(error_text: str) -> bool:
    return LOST_PEER_ERRORS.search(error_text) is not None


def root_cause(incidents: Sequence[Incident]) -> Incident | None:
    """By kind first, and by order of arrival only within a kind: victims often exit sooner."""
    failures = [each for each in incidents if each.cause is not Cause.LEFT_EARLY]
    if not failures:
        return None
    first = min(incidents, key=_remoteness)
    if first.cause is Cause.LEFT_EARLY:
        return replace(first, exit_code=failures[0].exit_code)
    # SLURM may signal the ranks a moment before their agents.
    same_signal = (
        each
        for each in incidents
        if each.cause is Cause.SIGNAL and each.exit_code == first.exit_code
    )
    return next(same_signal, first)


def _remoteness(incident: Incident) -> int:
    return CONSEQUENCES.index(incident.cause) if incident.cause in CONSEQUENCES else -1
