"""Finds arguments of `init_process_group()` or `new_group()` with which ranks can never meet.

It only explains a stall or a failure, and ends no job: a group may have members outside it.
"""

from collections import Counter
from collections.abc import Mapping

from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.rank_messages import UnusualInit
from safelaunch_agent.model.rank_snapshot import RankSnapshot
from safelaunch_agent.model.waits import Spans, from_spans
from safelaunch_agent.model.wording import NOBODY_SINGLED_OUT, counted, numbered

Inits = Mapping[int, UnusualInit]
Finding = tuple[list[int], str, str]  # the ranks, what the first of them has given, and the cure
LISTS_SHOWN = 4
SAME_LISTS = "call new_group() on every rank for every group, with the same lists in the same order"


def find_wrong_init(job: JobSnapshot) -> Incident | None:
    inits = {
        rank: each.unusual_init for rank, each in sorted(job.ranks.items()) if each.unusual_init
    }
    wrong_size = _wrong_size(inits, job)
    found = wrong_size or _wrong_rank(inits, job) or _wrong_address(inits, job)
    if not found:
        return None
    ranks, given, advice = found
    frames = inits[ranks[0]].frames
    alike = len(ranks) == 1 or wrong_size is not None
    who = "" if alike else f"for example, rank {ranks[0]} "
    place = "".join(f" at {frame}" for frame in frames[-1:])
    return Incident(
        Cause.HANG,
        job.hosts(ranks),
        f"{who}called init_process_group(){place} with {given}",
        frames=frames,
        advice=advice,
    ).blaming(ranks)


def _wrong_size(inits: Inits, job: JobSnapshot) -> Finding | None:
    """A smaller group is fine, as long as each of its ranks exists and is taken once."""
    takers = Counter((each.world_size, each.rank) for each in inits.values() if each.on_jobs_store)
    wrong = {size for (size, _), count in takers.items() if count > 1 and size > 1}
    wrong |= {each.world_size for each in inits.values() if each.rank >= each.world_size}
    wrong |= {each.world_size for each in inits.values() if each.world_size > job.world_size}
    ranks = [rank for rank, each in inits.items() if each.world_size in wrong - {job.world_size}]
    if not ranks:
        return None
    size = inits[ranks[0]].world_size
    given = f"world_size={size}, but the job has {counted(job.world_size, 'rank')}"
    return ranks, given, "leave world_size out, and WORLD_SIZE as the launcher has set it"


def _wrong_rank(inits: Inits, job: JobSnapshot) -> Finding | None:
    """Another order is fine, as long as no two take the same place."""
    takers: dict[int, list[int]] = {}
    for rank, each in job.ranks.items():
        if rank in inits and inits[rank].world_size == job.world_size:
            takers.setdefault(inits[rank].rank, []).append(rank)
        elif rank not in inits and each.inits:
            takers.setdefault(rank, []).append(rank)
    clashes = (
        (number, each)
        for number, each in takers.items()
        if len(each) > 1 or number >= job.world_size
    )
    ranks = sorted(rank for number, each in clashes for rank in each if rank != number)
    if not ranks:
        return None
    first, number = ranks[0], inits[ranks[0]].rank
    rivals = set(takers[number]) - {first}
    too = f", and {numbered('rank', rivals)} gave {number} too" if rivals else ""
    advice = "leave rank out, and RANK as the launcher has set it; no other variable is sure to fit"
    return ranks, f"rank={number}, but its RANK is {first}{too}", advice


def _wrong_address(inits: Inits, job: JobSnapshot) -> Finding | None:
    """The script's own store is hosted by its rank 0, so until that has come nothing is known."""
    ranks = [
        rank
        for rank, each in inits.items()
        if each.world_size == job.world_size and not (each.has_store or each.on_jobs_store)
    ]
    if not ranks or not all(job.rank(rank).inits for rank in range(job.world_size)):
        return None
    own = inits[ranks[0]]
    hosts = next((each.address for each in inits.values() if each.rank == 0), None)
    other = f"the job's is {own.jobs_address}"
    if hosts not in (None, own.address):
        other = f"rank 0 gave {hosts}, and {other}"
    advice = "leave init_method out, and MASTER_ADDR and MASTER_PORT as the launcher has set them"
    return ranks, f"the address {own.address}, where it finds no store; {other}", advice


def find_wrong_group(job: JobSnapshot) -> Incident | None:
    """torch names a group by the count of calls, so different lists mix their connections."""
    untried = {name: rank for rank, each in job.ranks.items() for name in _untried_groups(each)}
    for name, stuck in list(untried.items())[:LISTS_SHOWN]:
        lists: dict[Spans, list[int]] = {}
        for rank, each in job.ranks.items():
            if name in each.subgroups:
                lists.setdefault(each.subgroups[name], []).append(rank)
        if len(lists) > 1:
            return _describe_lists(sorted(lists.items(), key=lambda pair: len(pair[1])), stuck, job)
    return None


def _untried_groups(rank: RankSnapshot) -> list[str]:
    """Those that may hold it in their making or their first collective. Any other has worked."""
    is_making = any(wait.operation == "new_group" for wait in rank.waits)
    first_uses = [wait.members for wait in rank.waits if wait.sequence == 1]
    return [name for name, members in rank.subgroups.items() if is_making or members in first_uses]


def _describe_lists(lists: list[tuple[Spans, list[int]]], stuck: int, job: JobSnapshot) -> Incident:
    *odd, (_, most) = lists
    suspects = [rank for _, ranks in odd for rank in ranks]
    what = "gave new_group() another list of ranks than the others"
    if len(most) <= len(suspects):
        suspects += most
        what = f"they gave new_group() different lists of ranks; {NOBODY_SINGLED_OUT}"
    details = tuple(
        f"{numbered('rank', ranks)} gave {numbered('rank', from_spans(members, job.world_size))}"
        for members, ranks in lists[-LISTS_SHOWN:]
    )
    found = Incident(
        Cause.HANG, job.hosts(suspects), what, frames=job.frames(stuck), advice=SAME_LISTS
    )
    return found.adding(*details).blaming(suspects)
