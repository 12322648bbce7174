"""What nodes tell the head of their ranks' time, and what it finds in that."""

import enum

from msgspec import Struct

from safelaunch_agent.model.time_use import CollectiveTimes, Site, Use

# A round is half of `--slow-warning`. These many rounds are summed up as well, so that a cause
# which comes once an hour is weighed against the hours between.
SPANS = (1, 6, 36, 216)


class Contention(Struct, frozen=True, omit_defaults=True):
    """What holds a rank back, as it shows from outside."""

    cpu_wait: float = 0.0  # the share of time for which its main thread was ready, and did not run
    cpus: int = 0  # on which it may run
    is_throttled: bool = False  # by its cgroup's quota
    neighbour: str = ""  # the busiest process on those CPUs that is not the job's
    swaps: bool = False


class GpuTimes(Struct, frozen=True, omit_defaults=True):
    idle: float | None = None  # the share of time in which no kernel ran, not even NCCL's
    clock: float = 0.0  # in MHz
    slowdowns: tuple[str, ...] = ()
    collectives: CollectiveTimes | None = None


class Change(Struct, frozen=True):
    """A rank's steps have become longer."""

    step: int
    before: float  # seconds for a step
    after: float
    grown: Site | None  # the rank's own work if that explains it, and else its wait
    growth: float  # of that, in seconds a step


class RankTimes(Struct, frozen=True, array_like=True, gc=False):
    rank: int
    samples: int = 0  # 0 under `--no-instrument`
    step: int = 0
    steps: int = 0
    step_seconds: float = 0.0
    shares: dict[Use, float] = {}
    # Its own work, by the place in `NodeTimes.sites`: the share, and in how many steps it was seen.
    sites: dict[int, tuple[float, int]] = {}
    needless: float = 0.0  # the share in which it waited while another rank of its node worked
    communicates: bool = False
    in_pipeline: bool = False
    has_subgroups: bool = False
    worker: Site | None = None  # where its loader's workers mostly are
    gpu: GpuTimes | None = None
    contention: Contention = Contention()
    change: Change | None = None


class NodeTimes(Struct, frozen=True, tag=True):
    node_id: str
    host: str
    ranks: tuple[RankTimes, ...]
    sites: tuple[Site, ...] = ()
    attempt: int = 0
    span: int = 1
    is_rough: bool = False  # it has too few samples for a note, and one rank stands for all


class SlowCause(enum.Enum):
    DATA = "data"
    COLLECTOR = "collector"
    OWN_WORK = "own work"  # such as a log or a save
    SAME_LINES = "same lines"
    STAGE = "stage"
    UNEVEN = "uneven"
    SLOWER = "slower"
    STARVED = "starved"  # all that shows from outside


class Bound(enum.Enum):
    ABOUT = ""
    AT_LEAST = "at least "
    AT_MOST = "up to "


class Slowness(Struct, frozen=True):
    cause: SlowCause
    cost: float  # the share of the job's time that it would save without it
    ranks: tuple[int, ...] = ()  # none if it is no rank's fault
    hosts: tuple[str, ...] = ()
    step_seconds: float = 0.0
    bound: Bound = Bound.ABOUT
    site: Site | None = None
    site_share: float = 0.0
    worker: Site | None = None
    on_gpu: bool = False  # the time is lost there, where no stack shows it
    contention: Contention | None = None  # if that sets it apart from its peers
    gpu_slowdowns: tuple[str, ...] = ()
    change: Change | None = None


class JobTimes(Struct, frozen=True):
    """For the metrics."""

    step_seconds: float
    shares: dict[Use, float]
    slowest_rank: int | None
