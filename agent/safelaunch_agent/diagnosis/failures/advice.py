"""What to try after a failure that is no hang. Each piece of advice is for where it can work."""

import signal

from safelaunch_agent.diagnosis.hangs.rank_wording import ADVICE
from safelaunch_agent.diagnosis.known_errors import cure_by_words
from safelaunch_agent.model import gpu_faults
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.rank_snapshot import Activity
from safelaunch_agent.model.wording import NODE_LOST_ADVICE, advise_excluding

BY_CAUSE = {
    Cause.OUT_OF_MEMORY: "ask for more memory (--mem), or use fewer loader workers or ranks",
    Cause.NODE_LOST: NODE_LOST_ADVICE,
    Cause.NODE_BROKEN: advise_excluding(),
    Cause.STORE_DIED: "look in that node's dmesg for who ended it, and check its memory",
    Cause.LEFT_EARLY: ADVICE[Activity.ENDED],
    Cause.LOST_PEER: "check the network between the nodes, since no rank failed by itself",
    Cause.TIMED_OUT: "check the network, or raise the group's timeout",
}
BY_SIGNAL: dict[int, str] = {
    signal.SIGKILL: "look in the node's dmesg for who sent it; no cgroup counted a memory kill",
    signal.SIGTERM: "find what sent it SIGTERM, since safelaunch did not",
    signal.SIGSEGV: "suspect the native code that this line calls; `ulimit -c` keeps a core",
    **dict.fromkeys(
        (signal.SIGUSR1, signal.SIGUSR2),
        "give the script a handler: safelaunch passes this signal on",
    ),
    signal.SIGBUS: "check that /dev/shm is not full, and that no mapped file has shrunk",
    signal.SIGILL: "use builds of its native libraries that suit this node's CPU",
}
IF_TRANSIENT = "if the fault is transient, add --max-restarts"


def advice_for(cause: Incident, has_restarts: bool) -> str:
    """Nothing where we know no more than the error says."""
    for_gpu = gpu_faults.cure_for(cause.gpu_fault, cause.message)
    known = cause.advice or for_gpu or BY_CAUSE.get(cause.cause) or _for_signal(cause)
    may_pass = (cause.cause is Cause.STORE_DIED or cause.from_outside) and not has_restarts
    return "; ".join(filter(None, [known or cure_by_words(cause.message), IF_TRANSIENT * may_pass]))


def _for_signal(cause: Incident) -> str | None:
    """The rank's own, or that of its child."""
    return None if cause.exception else BY_SIGNAL.get(cause.childs_signal or cause.exit_code - 128)
