"""Decides what an agent does once it has lost the head under `--recover`.

With `--no-kill`, SLURM does not requeue a job whose batch host is lost, so a survivor must. But an
agent cannot tell a dead head from a cut in its own line, and so it takes SLURM's word for it.
"""

import enum
import signal
from dataclasses import dataclass


class Duty(enum.Enum):
    WAIT = "nothing is known yet"
    LEAVE = "the job is in other hands, or over"
    REQUEUE = "the batch host is lost"


@dataclass(frozen=True)
class SlurmsView:
    state: str  # the job's
    was_requeued: bool
    has_batch_host: bool  # among its nodes
    script_status: int
    batch_host_state: str = ""  # empty while it is in service


def duty_of_survivor(view: SlurmsView) -> Duty:
    if view.was_requeued:
        return Duty.LEAVE
    if view.state in ("RUNNING", "SUSPENDED"):
        is_silent = view.batch_host_state.endswith("*")
        return Duty.REQUEUE if is_silent or not view.has_batch_host else Duty.WAIT
    # On a node that is set DOWN and still answers, SLURM kills the script, and so ends the job.
    was_killed = view.script_status == signal.SIGKILL and view.state in ("COMPLETING", "FAILED")
    return Duty.REQUEUE if was_killed and view.batch_host_state.startswith("down") else Duty.LEAVE
