"""What the named port tells anybody who asks, and whether a node may join that head."""

import enum
import hashlib
from typing import Annotated

from msgspec import Meta, Struct

from safelaunch_agent.model.version import PROTOCOL_VERSION
from safelaunch_agent.model.wording import GIVE_SECRET

PublicKey = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Secret(enum.Enum):
    """The kind that a node has, or could have."""

    NONE = enum.auto()
    MUNGES = enum.auto()
    GIVEN = enum.auto()


def conceal(job_id: str, head_id: str) -> str:
    return hashlib.sha256(f"{head_id}/{job_id}".encode(errors="replace")).hexdigest()


class Greeting(Struct, frozen=True):
    version: int
    job_id: str  # concealed
    head_id: str  # random
    control_port: int
    secured: bool = False  # only a node with the secret gets in
    sealed_secret: str | None = None  # by munge, if the user has given none
    public_key: PublicKey | None = None  # unless it is `secured`
    address: str | None = None  # the head's own end of the connection, which NAT may hide

    def is_of(self, job_id: str) -> bool:
        return self.job_id == conceal(job_id, self.head_id)

    def objection(self, job_id: str, own: Secret, where: str) -> tuple[str, str] | None:
        """Why a node cannot join this head: for the node's log, and for the head's."""
        if self.version != PROTOCOL_VERSION:
            versions = f"protocol {PROTOCOL_VERSION}, and the head {self.version}"
            return (
                f"this safelaunch speaks {versions}; install the same on every node",
                f"its safelaunch speaks {versions}",
            )
        if not self.is_of(job_id):
            return (
                f"{where} is already in use by a job with another --rdzv-id than {job_id!r}; "
                "give each job a port of its own",
                f"it belongs to the job with --rdzv-id {job_id[:200]!r}",
            )
        if (was_given_one := self.secured and not self.sealed_secret) != (own is Secret.GIVEN):
            who = (
                "the head has a secret and this node has none"
                if was_given_one
                else "this node has a secret and the head has none"
            )
            return f"{who}; {GIVE_SECRET}", "it has a secret, and the head has none"
        if own is Secret.MUNGES and not self.sealed_secret:
            return (
                f"the head at {where} has no secret, though munge could carry one, so it may be "
                f"a stranger's; if it is yours and lacks munge, as in a container, {GIVE_SECRET}",
                f"it has munge, and joins no head without a secret; {GIVE_SECRET}",
            )
        return None
