"""What `safelaunch-ctl stop`, `restart` and `signal` do to a job."""

import signal

from safelaunch_agent.model.ctl_messages import CtlRequest, Verb
from safelaunch_agent.model.events import Fault, Signalled, Source
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.phases import Phase
from safelaunch_agent.model.wording import GIVE_SECRET

NOT_FROM_A_SPARE = (
    "the job has no secret, so its head takes no request from a spare; "
    f"ask on a node that has ranks, or {GIVE_SECRET}"
)


def refusal(request: CtlRequest, phase: Phase, is_paused: bool) -> str:
    """Empty if it can be done now."""
    possible = phase is Phase.RUNNING or is_paused or request.verb is Verb.STOP
    return "" if possible else f"the job is {phase.value}"


def event_for(request: CtlRequest, host: str) -> Signalled | Fault | None:
    if request.verb is Verb.RESTART:
        return Fault(Incident(Cause.RESTART_REQUESTED, host, "a restart was asked for"))
    if request.verb is Verb.STOP:
        return Signalled(signal.SIGTERM, Source.CTL_STOP)
    valid = request.number in signal.valid_signals()
    return Signalled(request.number, Source.CTL_SIGNAL) if valid else None
