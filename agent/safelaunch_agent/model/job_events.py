"""What `--on-event` is told. The format is public."""

from msgspec import Struct

from safelaunch_agent.model.report import RootCause


class JobEvent(Struct, frozen=True):
    event: str  # hang, failure, swap, requeue or end
    text: str
    root_cause: RootCause | None = None
    nodes: tuple[str, ...] = ()  # those that the job goes on without
    exit_code: int | None = None
    job: str = ""
    time: float = 0.0
