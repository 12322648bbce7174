"""What `safelaunch-ctl` asks, and how the answer is gathered.

A request goes to the nearest agent, and from there to the head. The head queries every node, and
sends one answer back the same way. No state machine takes part, so a look changes nothing.
"""

import enum

from msgspec import Struct

from safelaunch_agent.model.profile import Profile
from safelaunch_agent.model.slowness import NodeTimes
from safelaunch_agent.model.stacks import Stacks

SOCKET_NAME = "control"


class Verb(enum.Enum):
    IDENTIFY = "identify"  # the nearest agent answers this one by itself
    STATUS = "status"
    STACKS = "stacks"
    PROFILE = "profile"
    STOP = "stop"
    RESTART = "restart"
    SIGNAL = "signal"


class CtlRequest(Struct, frozen=True, tag=True):
    id: str
    verb: Verb
    number: int = 0  # of a signal, or the milliseconds of a profile
    node_id: str = ""  # of the agent that passed it on


class CtlQuery(Struct, frozen=True, tag=True):
    id: str
    verb: Verb
    milliseconds: int = 0  # for which to sample
    most_stacks: int = 0
    wants_times: bool = False  # the head has too few rounds to name a straggler


class RankVitals(Struct, frozen=True, gc=False):
    """`status --json` shows it as it is."""

    rank: int
    state: str
    pid: int | None = None
    last_heartbeat: float | None = None  # seconds ago
    collectives_per_second: float | None = None
    step: int | None = None
    cpu_percent: float | None = None
    memory_bytes: int | None = None
    waiting_share: float | None = None  # of its time, spent waiting for other ranks
    waits_for: str = ""
    step_seconds: float | None = None


class NodeAnswer(Struct, frozen=True, tag=True):
    id: str
    node_id: str
    ranks: tuple[RankVitals, ...] = ()
    stacks: tuple[Stacks, ...] = ()
    halves: tuple[NodeTimes, ...] = ()  # of the time for which it has sampled
    profiles: tuple[Profile, ...] = ()


class NodeView(Struct, frozen=True):
    host: str
    state: str
    last_heartbeat: float
    ranks: tuple[RankVitals, ...] = ()


class Identity(Struct, frozen=True):
    job: str
    slurm_jobs: tuple[str, ...]  # an array's task has two names
    pid: int
    command: str
    has_place: bool = False  # it runs ranks, or has run some


class JobAnswer(Struct, frozen=True, tag=True):
    id: str
    phase: str = ""
    attempt: int = 0
    seconds_left: float | None = None
    nodes: tuple[NodeView, ...] = ()
    straggler: int | None = None
    stacks: tuple[Stacks, ...] = ()
    identity: Identity | None = None
    error: str = ""
    unanswered: str = ""  # the ranks whose nodes gave no answer, in words
    slow: tuple[str, ...] = ()  # the notes that hold now
    profiles: tuple[Profile, ...] = ()
    world_size: int = 0
