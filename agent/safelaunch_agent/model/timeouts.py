"""How long each wait may take: the user's limits, and those of ours that several parts share."""

import signal
from dataclasses import dataclass

# Between two looks for something that tells nobody when it happens: if the job waits for it, and
# if it does not.
POLL, IDLE_POLL = 0.05, 1.0
# For what is nearly done or should take no time, when the job must move on or a SIGKILL is near.
LAST_MOMENT = 2.0
# For a machine or a service that is up to answer, however busy.
TIME_TO_ANSWER = 5.0

# Each level of a look at a rank gets the time of those beneath it, and some for itself.
TIME_FOR_GPU = 0.3  # the rank waits for its flight recorder
TIME_FOR_RANK = 2 * TIME_FOR_GPU  # its agent waits for the rank
TIME_FOR_NATIVE_STACK = 2 * TIME_FOR_RANK  # and meanwhile for py-spy
TIME_FOR_CHILDREN = 0.8  # and then for the rank's children
TIME_FOR_STACKS = TIME_FOR_NATIVE_STACK + TIME_FOR_CHILDREN

LONGEST_BEAT = 1.0
# For a peer that has hung up; and for any once the job is over, or has been asked to stop.
IMPATIENT_SILENCE = TIME_TO_ANSWER
# For a change to show: two looks, and their way to the head.
TIME_TO_SHOW = 3 * LONGEST_BEAT
# Beyond --heartbeat-timeout, so that a cut just short of it still leaves time to connect again.
TIME_TO_RECONNECT = 3.0
# The head waits this much longer than a node's lease lasts, and the node kills its ranks meanwhile.
TIME_TO_KILL = 1.0


@dataclass(frozen=True)
class Timeouts:
    """In seconds; `math.inf` is never."""

    heartbeat: float = 60.0
    barrier: float = 60.0
    exit: float = 60.0
    shutdown: float = 30.0
    after_term: float | None = None  # in place of `shutdown`, when the job gets SIGTERM
    join: float = 600.0
    last_call: float = 30.0
    uninterruptible: float = float("inf")
    hang: float = float("inf")
    hang_warning: float = 60.0
    ends_stopped_ranks: bool = False  # after `heartbeat`; somebody may mean to continue them
    only_warns: bool = False  # no hang ends the job, whatever its limit or proof

    @property
    def beat_interval(self) -> float:
        """Each beat holds a step up, so only a limit that a second would blur gets more."""
        return min(LONGEST_BEAT / (2 if self.hang < 60 * LONGEST_BEAT else 1), self.heartbeat / 4)

    @property
    def missed_beat(self) -> float:
        """What a rank's beat has said is out of date after this long."""
        return 1.5 * self.beat_interval

    @property
    def ends_hangs(self) -> bool:
        return self.hang < float("inf")

    @property
    def wakeable_exit(self) -> float:
        """In place of `exit`, for a finished rank that a timer or the outside could still wake."""
        return 10 * self.exit

    @property
    def probe_after(self) -> float:
        """A shorter wait is not looked into, since a look costs every rank a tenth of a second."""
        return min(4.0, self.hang / 4, self.hang_warning / 2)

    @property
    def last_straggler(self) -> float:
        """How long a live agent may need after another has left: to stop its ranks, and sweep."""
        return self.longest_shutdown + 15

    @property
    def longest_shutdown(self) -> float:
        return max(self.shutdown, self.after_term or 0)

    def grace(self, stop_signal: int | None, preemption_grace: float = 0.0) -> float:
        """`stop_signal` is None after a failure. SLURM's KillWait begins after its GraceTime."""
        if stop_signal == signal.SIGTERM and self.after_term is not None:
            return preemption_grace + self.after_term
        return self.shutdown
