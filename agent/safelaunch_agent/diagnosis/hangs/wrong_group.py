"""Finds ranks that have given one call of `new_group()` different lists.

torch names a group by the count of such calls, so their connections mix, and some rank is left
waiting. Like `wrong_init.py`, this only explains a stall.
"""

from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.rank_snapshot import RankSnapshot
from safelaunch_agent.model.waits import Spans, from_spans
from safelaunch_agent.model.wording import NOBODY_SINGLED_OUT, numbered

LISTS_SHOWN = 4
ADVICE = "call new_group() on every rank for every group, with the same lists in the same order"


def find_wrong_group(job: JobSnapshot) -> Incident | None:
    untried = {name: rank for rank, each in job.ranks.items() for name in _untried_groups(each)}
    for name, stuck in list(untried.items())[:LISTS_SHOWN]:
        lists: dict[Spans, list[int]] = {}
        for rank, each in job.ranks.items():
            if name in each.subgroups:
                lists.setdefault(each.subgroups[name], []).append(rank)
        if len(lists) > 1:
            return _describe(sorted(lists.items(), key=lambda pair: len(pair[1])), stuck, job)
    return None


def _untried_groups(rank: RankSnapshot) -> list[str]:
    """Those that may hold it in their making or their first collective. Any other has worked."""
    is_making = any(wait.operation == "new_group" for wait in rank.waits)
    first_uses = [wait.members for wait in rank.waits if wait.sequence == 1]
    return [name for name, members in rank.subgroups.items() if is_making or members in first_uses]


def _describe(lists: list[tuple[Spans, list[int]]], stuck: int, job: JobSnapshot) -> Incident:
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
    found = Incident(Cause.HANG, job.hosts(suspects), what, frames=job.frames(stuck), advice=ADVICE)
    return found.adding(*details).blaming(suspects)
