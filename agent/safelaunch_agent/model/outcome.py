"""How a job has ended, for the caller of `elastic_launch`. Unlike the report, it is private."""

from msgspec import Struct

from safelaunch_agent.model.incidents import Verdict


class OwnRank(Struct, frozen=True):
    rank: int
    local_rank: int
    pid: int | None


class JobOutcome(Struct, frozen=True):
    """Of the last attempt."""

    verdict: Verdict
    own_ranks: list[OwnRank]
    returncodes: dict[int, int | None]  # of all ranks on the head, and elsewhere of the node's own
