"""Says what a stop signal has met, so that a job which idled until its time limit leaves a clue."""

import signal
from collections.abc import Sequence

from msgspec.structs import replace

from safelaunch_agent.diagnosis.hangs import rank_wording
from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.diagnosis.hangs.wrong_arguments import find_wrong_init
from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.messages import Interruption
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.notices import FIRST_NOTICE
from safelaunch_agent.model.wording import duration, numbered

INTERRUPTIONS = {
    Interruption.KILLED: "had to be killed",
    Interruption.IN_SCRIPT: "died of the signal",
    Interruption.AFTER_SCRIPT: "died of the signal after the script had ended",
}


def describe_stop(
    stop: Incident, nodes: Sequence[NodeSnapshot], stopped_at: float, warning: str
) -> Incident:
    """After Ctrl-C each rank prints its own stack."""
    interrupted = stop.exit_code == 128 + signal.SIGINT
    job, what = JobSnapshot(nodes, stopped_at), f"{stop.what}; {_describe_ends(nodes)}"
    places = [] if interrupted else _describe_places(job)
    if not interrupted and (wrong := find_wrong_init(job)):  # any warning has said the same
        return replace(stop, what=what, details=(*places, str(wrong)), advice=wrong.advice)
    warned = [f"the last warning still held: {warning}"] if warning else []
    return replace(stop, what=what, details=(*places, *warned))


def _describe_places(job: JobSnapshot) -> list[str]:
    def still_for(rank: int) -> float:
        """Work counts only where no collective could show progress."""
        each = job.ranks[rank]
        has_steps = each.initialised or each.calls_heartbeat
        return max(job.now - max(each.progress_at, 0 if has_steps else each.work_at), 0)

    def describe(ranks: list[int]) -> str:
        place = rank_wording.describe_place(ranks[0], job) or " at an unknown line"
        return f"stood{place}, {duration(min(map(still_for, ranks)))} after the last progress"

    running = (rank for rank, each in job.ranks.items() if not each.returned)
    telling = [rank for rank in running if job.frames(rank) or still_for(rank) >= FIRST_NOTICE]
    places = rank_wording.by_place(telling, job)
    return rank_wording.describe_places(places, map(describe, places))


def _describe_ends(nodes: Sequence[NodeSnapshot]) -> str:
    ends = [end for node in nodes for end in node.status.ends]
    if worst := max((end.interruption for end in ends), default=Interruption.NONE):
        ranks = [end.rank for end in ends if end.interruption is worst]
        return f"{numbered('rank', ranks)} {INTERRUPTIONS[worst]}"
    started = any(end.returncode is not None for end in ends)
    return "the ranks ended by themselves" if started else "no rank had started"
