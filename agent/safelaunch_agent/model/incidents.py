"""What can go wrong in a job, and the verdict that it leads to."""

import enum
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from safelaunch_agent.model.checkpoints import ErrorsPaths
from safelaunch_agent.model.ddp_state import DdpState
from safelaunch_agent.model.gpu_faults import GpuFault
from safelaunch_agent.model.notices import Level, Say
from safelaunch_agent.model.origins import Origin
from safelaunch_agent.model.stacks import Frame, describe_frames
from safelaunch_agent.model.wording import numbered, signal_name

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2
EXIT_DO_NOT_RESTART, EXIT_BAD_NODE = 93, 94  # a script's, and only under --recover
EXIT_CUT_SHORT = 95
EXIT_PAUSED = 96
FRAMES_SHOWN = 6
MOST_LINES = 25
MOST_SUSPECTS_SENT = 256


class Cause(enum.Enum):
    BAD_INPUT = "bad input"
    SIGNAL = "signal"  # an agent was told to stop
    PAUSED = "paused"  # before the time limit, to go on after a requeue
    JOIN_TIMEOUT = "join timeout"
    NODE_JOINED = "node joined"
    NODE_LEFT = "node left"
    RESTART_REQUESTED = "restart requested"
    NODE_LOST = "node lost"
    STORE_DIED = "store died"
    RANK_FAILED = "rank failed"
    OUT_OF_MEMORY = "out of memory"
    HANG = "hang"
    NODE_BROKEN = "node broken"  # it cannot run ranks again
    TIMED_OUT = "timed out"  # torch gave up a wait for other ranks
    LEFT_EARLY = "left early"  # a rank closed its connections; no failure unless a peer then fails
    MAY_HAVE_LEFT_EARLY = "may have left early"  # likewise, during a wait that names no peer
    FAILED_WHILE_STOPPING = "failed while stopping"
    LOST_PEER = "lost peer"  # a rank failed because another had gone
    CUT_SHORT = "cut short"  # a finished rank was ended while it might still have done work


DEPARTURES = (Cause.LEFT_EARLY, Cause.MAY_HAVE_LEFT_EARLY)  # by themselves, they are no failure
FAILED_WAITS = (Cause.HANG, Cause.LOST_PEER, Cause.TIMED_OUT)
PLANNED = (Cause.NODE_JOINED, Cause.NODE_LEFT, Cause.RESTART_REQUESTED, Cause.PAUSED)
LEVELS = {Cause.BAD_INPUT: Level.ERROR, Cause.SIGNAL: Level.STOPPED, Cause.PAUSED: Level.STOPPED}


class Incident(Struct, frozen=True):
    cause: Cause
    host: str
    what: str
    exit_code: int = EXIT_FAILURE
    rank: int | None = None
    suspects: tuple[int, ...] = ()  # where the evidence singles out no rank
    frames: tuple[Frame, ...] = ()  # the user's
    details: tuple[str, ...] = ()
    affected: str = ""
    advice: str = ""
    gpu_fault: GpuFault | None = None
    all_suspects: str = ""  # in words, once `suspects` has been cut short
    from_outside: bool = False  # the network, a server or the storage has failed the rank
    exception: str = ""  # its type's name, if one has ended the rank
    message: str = ""  # the error as the rank gave it, for rules to search; `what` adds ours
    childs_signal: int | None = None  # the rank has only passed on that this killed its child
    paths: ErrorsPaths | None = None
    origin: Origin | None = None  # of the exception or the crash
    ddp: DdpState | None = None
    compared: tuple[int, ...] = ()  # the two ranks that the exception's message sets side by side
    relayed: tuple[int, ...] = ()  # the ranks whose errors it passes on

    @property
    def needs_other_errors(self) -> bool:
        """Only those of the other ranks will show who is at fault, so they get time to raise."""
        return bool(self.compared) or (bool(self.relayed) and self.rank not in self.relayed)

    def __str__(self) -> str:
        ranks = self.suspects if self.rank is None else [self.rank]
        who = self.all_suspects or numbered("rank", ranks)
        where = f"{who} on {self.host}" if ranks else self.host
        return f"{where}: {self.what}" if where else self.what

    def adding(self, *details: str) -> "Incident":
        return replace(self, details=(*self.details, *details))

    def blaming(self, ranks: Collection[int]) -> "Incident":
        if len(ranks) == 1:
            return replace(self, rank=min(ranks), suspects=())
        return replace(self, rank=None, suspects=tuple(sorted(ranks)))

    def in_full(self) -> str:
        """In `MOST_LINES`. The outer frames give way first, and then the last details."""
        end = [f"  affected: {self.affected}"] if self.affected else []
        end += [f"  try: {self.advice}"] if self.advice else []
        room = MOST_LINES - 1 - len(end)
        shown = max(min(FRAMES_SHOWN, (room - len(self.details)) // 2), 1)
        middle = describe_frames(self.frames[-shown:], "    ")
        middle += [f"  {detail}" for detail in self.details]
        if len(middle) > room:
            middle[room - 1 :] = [f"  and {len(middle) - room + 1} more, which --report keeps"]
        return "\n".join([str(self), *middle, *end])


def stop_request(host: str, number: int, by_ctl: bool) -> Incident:
    how = "safelaunch-ctl sent" if by_ctl else "the agent received"
    return Incident(Cause.SIGNAL, host, f"{how} {signal_name(number)}", 128 + number)


PAUSE = Incident(
    Cause.PAUSED, "", "the script has ended after the warning, perhaps with work left", EXIT_PAUSED
)
STOP_AT_LIMIT = Incident(Cause.PAUSED, "", "the job was stopped before its time limit", EXIT_PAUSED)


class Verdict(Struct, frozen=True):
    """How the job ended. Without a root cause, it succeeded."""

    root_cause: Incident | None = None
    after_warning: bool = False  # the ranks ended well, because they had been warned
    wants_requeue: bool = False  # in the verdict that the nodes get, SLURM has granted it
    has_saved: bool = False  # a checkpoint, in this allocation

    @property
    def is_pause(self) -> bool:
        return self.root_cause is not None and self.root_cause.cause is Cause.PAUSED

    @property
    def outcome(self) -> str:
        if self.root_cause is None:
            return "succeeded"
        return "stopped" if self.root_cause.cause in (Cause.SIGNAL, Cause.PAUSED) else "failed"

    @property
    def exit_code(self) -> int:
        return self.root_cause.exit_code if self.root_cause else 0

    def not_requeued(self, why: str) -> "Verdict":
        cause, words = self.root_cause, f"not requeued, since {why}"
        assert cause
        if cause.cause is Cause.PAUSED:
            cause = replace(cause, what=f"{cause.what}, and is {words}")
        else:
            cause = cause.adding(words)
        return replace(self, root_cause=cause, wants_requeue=False)

    def abridged(self) -> "Verdict":
        """With the same words. It goes to every node, so it must not also grow with the job."""
        cause = self.root_cause
        if cause is None or len(cause.suspects) <= MOST_SUSPECTS_SENT:
            return self
        some, words = cause.suspects[:MOST_SUSPECTS_SENT], numbered("rank", cause.suspects)
        return replace(self, root_cause=replace(cause, suspects=some, all_suspects=words))

    def is_worth_saying(self, head_says_it_here: bool) -> bool:
        """A success is silent, and one log needs a verdict once. A refusal is a node's own."""
        cause = self.root_cause
        if cause is None or self.wants_requeue:  # the head has said why it requeues the job
            return False
        return cause.cause is Cause.BAD_INPUT or not head_says_it_here

    def notice(self) -> Say:
        if self.root_cause is None:
            return Say("the job succeeded")
        return Say(self.root_cause.in_full(), LEVELS.get(self.root_cause.cause, Level.ROOT_CAUSE))

    def describe(self) -> str:
        return str(self.notice())
