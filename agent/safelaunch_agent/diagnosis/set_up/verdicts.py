"""Adds to a verdict the flaws and the troubled links that may explain it."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from safelaunch_agent.diagnosis.set_up import wording
from safelaunch_agent.model import gpu_faults
from safelaunch_agent.model.error_kinds import BACKENDS_ERRORS
from safelaunch_agent.model.incidents import DEPARTURES, FAILED_WAITS, Cause, Incident
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.set_up import GLOO_INTERFACE, Flaw, FlawKind
from safelaunch_agent.model.timeouts import TIME_TO_SHOW
from safelaunch_agent.model.wording import counted, printable

MOST_LINES = 3
FEWEST_ERRORS = 10  # a healthy link has one now and then
OF_RANKS = (*FAILED_WAITS, *DEPARTURES, Cause.RANK_FAILED)
# What each library says of an interface that it cannot use.
GLOOS_WORDS = re.compile(r"Unable to find address for|connectFullMesh")
NCCLS_WORDS = re.compile(r"no socket interface found", re.IGNORECASE)

OTHER_CODE = (FlawKind.SCRIPT, FlawKind.VERSION)
OTHER_GPUS = (FlawKind.DRIVER, FlawKind.GPU_COUNT, FlawKind.GPU_KIND)
ONLY_WASTE = (FlawKind.IDLE_GPUS, FlawKind.FEW_CPUS, FlawKind.BOUND_TO_FEW_CPUS, FlawKind.PORT_SLOW)


def add_to(
    cause: Incident, flaws: Sequence[Flaw], nodes: Sequence[NodeSnapshot], checking: bool
) -> Incident:
    if cause.cause not in OF_RANKS:
        return cause
    telling = [each for each in flaws if _may_explain(each, cause)][:MOST_LINES]
    if proven := next((each for each in telling if _is_proven(each, cause)), None):
        if proven.hosts[1:] and not checking:  # which rank raised first is chance
            what, details = wording.describe(proven), (f"that led to this: {cause}",)
            cause = replace(cause, host="", rank=None, what=what, details=details)
            return replace(cause, frames=(), affected="", advice=wording.cure_for(proven))
        known = (wording.describe(proven), *cause.details)
        return replace(cause, details=known, advice=wording.cure_for(proven))
    lines = [f"it may be because {wording.in_full(each)}" for each in telling]
    if is_about_network(cause):
        lines[:0] = describe_links((node, _last_progress(node)) for node in nodes)
    return replace(cause, details=(*lines, *cause.details))


def is_about_network(cause: Incident) -> bool:
    """Or it may be: a hang looks the same."""
    in_backend = bool(BACKENDS_ERRORS.search(cause.message))
    return (
        cause.cause in FAILED_WAITS or in_backend or gpu_faults.is_networks_fault(cause.gpu_fault)
    )


def _may_explain(flaw: Flaw, cause: Incident) -> bool:
    if flaw.kind is FlawKind.LONG_TMPDIR:  # where the error shows, it brings the same cure
        return cause.cause is Cause.HANG and "AF_UNIX" not in cause.in_full()
    if flaw.kind in OTHER_GPUS and cause.host in flaw.hosts:
        return cause.gpu_fault is not None or "CUDA" in cause.message or is_about_network(cause)
    return flaw.kind in OTHER_CODE or (flaw.kind not in ONLY_WASTE and is_about_network(cause))


def _is_proven(flaw: Flaw, cause: Incident) -> bool:
    words = GLOOS_WORDS if flaw.subject == GLOO_INTERFACE else NCCLS_WORDS
    return flaw.kind in wording.INTERFACE_FLAWS and bool(words.search(cause.message))


def describe_links(nodes: Iterable[tuple[NodeSnapshot, float]]) -> list[str]:
    """Each node comes with the moment on its own clock from which trouble counts."""
    lines = [line for node, since in nodes for line in _describe_links(node, since)]
    more = [f"and {len(lines) - MOST_LINES} more links"] if lines[MOST_LINES:] else []
    return lines[:MOST_LINES] + more


def _describe_links(node: NodeSnapshot, since: float) -> Iterator[str]:
    for each in node.facts.troubles if node.facts else ():
        news = ["is down"] * each.is_down
        if each.went_down and each.went_down_at >= since and not each.is_down:
            news.append(f"went down {counted(each.went_down, 'time')}")
        if each.errors >= FEWEST_ERRORS and each.errors_at >= since:
            news.append(f"has counted {each.errors} errors")
        if news:
            yield printable(f"the link {each.link} of {node.host} {' and '.join(news)}")


def find_broken_link(node: NodeSnapshot, cause: Incident | None) -> str:
    """Proof against the node: the network has failed the job, and this link went down just then."""
    if not (cause and node.facts and cause.cause in OF_RANKS and is_about_network(cause)):
        return ""
    since = _last_progress(node)
    down = (
        e for e in node.facts.troubles if e.is_down or (e.went_down and e.went_down_at >= since)
    )
    return next((printable(f"its link {each.link} went down") for each in down), "")


def _last_progress(node: NodeSnapshot) -> float:
    """Trouble that the ranks have trained through explains nothing."""
    last = min((end.last_progress or -math.inf for end in node.status.ends), default=-math.inf)
    return last - TIME_TO_SHOW  # a beat tells of progress some time after it
