"""Adds to a verdict what had run out on the culprit's node, or in the store."""

import signal
from collections.abc import Sequence

from msgspec.structs import replace

from safelaunch_agent.model.incidents import FAILED_WAITS, Cause, Incident
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.shortages import SHARED_MEMORY, Resource, Shortage
from safelaunch_agent.model.wording import size

STORES_ERRORS = ("DistNetworkError", "DistStoreError")
RAISE_LIMIT = "raise `ulimit {}` in the batch script"
ADVICE = {
    Resource.SPACE: "free some space there, keep fewer checkpoints, or write elsewhere",
    Resource.INODES: "remove files there, or write fewer and larger ones",
    Resource.QUOTA: "free some of your quota there, or write elsewhere",
    Resource.FILE_SIZE: RAISE_LIMIT.format("-f"),
    Resource.DESCRIPTORS: "close what the script leaves open, or copy the batches that it keeps; "
    f"or {RAISE_LIMIT.format('-n')}",
    Resource.USERS_PROCESSES: f"start fewer workers and threads, or {RAISE_LIMIT.format('-u')}",
    Resource.CGROUPS_PROCESSES: "start fewer workers and threads, or have pids.max raised",
}
MORE_SHARED_MEMORY = "give the job a larger /dev/shm (--shm-size), or use fewer loader workers"
FOR_STORE = "raise the hard limit, `ulimit -Hn`, on that node, or open fewer stores in the ranks"


def add_to(cause: Incident, nodes: Sequence[NodeSnapshot]) -> Incident:
    blamed = set(cause.suspects) | {cause.rank}
    found = [(each, node.host) for node in nodes for each in node.status.shortages]
    for shortage, host in found:
        if shortage.rank is None and _may_have_missed_store(cause):
            what = f"the store has run out of file descriptors (its limit is {shortage.limit})"
            details = (f"that led to this: {cause}",)
            return Incident(
                Cause.STORE_DIED, host, what, cause.exit_code, details=details, advice=FOR_STORE
            )
    own = [(each, host) for each, host in found if each.rank is not None and each.rank in blamed]
    lines = dict.fromkeys(_describe(each, host) for each, host in own)
    telling = [each for each, _ in own if _explains(each, cause)]
    advice = _advice_for(telling[0]) if telling else cause.advice
    return replace(cause, details=(*list(lines)[:3], *cause.details), advice=advice)


def _explains(shortage: Shortage, cause: Incident) -> bool:
    """A write to a mapped page for which there is no room is a bus error."""
    is_bus_error = signal.SIGBUS in (cause.childs_signal, cause.exit_code - 128)
    return shortage.explains or (is_bus_error and shortage.mount == SHARED_MEMORY)


def _may_have_missed_store(cause: Incident) -> bool:
    return cause.cause in FAILED_WAITS or cause.exception in STORES_ERRORS


def _advice_for(shortage: Shortage) -> str:
    is_shared_memory = shortage.resource is Resource.SPACE and shortage.mount == SHARED_MEMORY
    return MORE_SHARED_MEMORY if is_shared_memory else ADVICE[shortage.resource]


def _describe(shortage: Shortage, host: str) -> str:
    limit, file = shortage.limit, shortage.file
    place = f"the file system {shortage.mount} on {host}"
    match shortage.resource:
        case Resource.SPACE if shortage.free:
            lack = f"{place} had no room for it ({size(shortage.free)} of {size(limit)} are free)"
        case Resource.SPACE:
            lack = f"{place} is full ({size(limit)})"
        case Resource.INODES:
            lack = f"{place} has run out of inodes ({limit})"
        case Resource.QUOTA:
            lack = f"your quota on {place} is used up"
        case Resource.FILE_SIZE:
            lack = f"no file may be larger than {size(limit)}"
        case Resource.DESCRIPTORS:
            who = "a child of it has" if shortage.in_child else "it has"
            lack = f"{who} run out of file descriptors (the limit is {limit})"
        case Resource.USERS_PROCESSES:
            lack = (
                f"your user has run out of processes and threads on {host} (the limit is {limit})"
            )
        case Resource.CGROUPS_PROCESSES:
            lack = f"the job's cgroup has run out of processes and threads (the limit is {limit})"
    if file in ("", shortage.mount):
        return lack
    return f"{lack}, so {file} {'is incomplete' if shortage.is_left else 'could not be written'}"
