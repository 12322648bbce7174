"""What a rank spends its time on, as samples of its main thread's stack show it."""

import enum
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from safelaunch_agent.model.patterns import lazy
from safelaunch_agent.model.places import Occupation, occupation_of
from safelaunch_agent.model.stacks import Frame, is_installed, is_pythons

# For each `--slow-warning`, however long that is. The samples fix a share to about 1.5 points.
SAMPLES, SLICES = 1200, 30
MOST_STACKS = 400  # of one rank, in a profile
STATUS_SECONDS = 2.0  # for which `safelaunch-ctl status` samples

# Each matches "file:function".
_LOADS = lazy(r".*/accelerate/data_loader\.py:.*|.*:_*(get|next|load|fetch|read)_batch\w*")
_COMPUTES = lazy(
    r".*/torch/(nn|autograd|optim|amp|_inductor|distributed/(fsdp|pipelining|tensor))/.*"
    r"|.*:_*(forward\w*|train(ing)?_step|compute_loss)"
)
_PIPES = lazy(r".*/pipe(lining|line_parallel)?/.*|.*/distributed_c10d\.py:recv")


class Use(enum.Enum):
    DATA = "data"
    COMPUTE = "compute"
    PEERS = "peers"
    GPU = "gpu"  # it waits for its own, which may compute or wait for peers
    SAVING = "saving"
    COLLECTOR = "collector"
    EVALUATING = "evaluating"
    COMPILING = "compiling"
    OTHER = "other"


WAITS = (Use.PEERS, Use.GPU)
_USES = {
    Occupation.SAVE: Use.SAVING,
    Occupation.EVALUATE: Use.EVALUATING,
    Occupation.LOAD_BATCH: Use.DATA,
    Occupation.BACKWARD: Use.COMPUTE,
    Occupation.COMPILE: Use.COMPILING,
}


class Site(Struct, frozen=True, array_like=True, gc=False):
    use: Use
    line: Frame | None = None  # the user's innermost
    within: Frame | None = None  # the innermost beneath it in a library other than torch


class StepTimes(Struct, frozen=True, array_like=True, gc=False):
    last: int = 0  # its number
    count: int = 0
    usual_count: int = 0  # without those that hold an evaluation, a save or the like
    usual_seconds: float = 0.0
    counter: int = 0  # it changes when the script goes on to train something else
    seconds: float = 0.0  # of all `count`


class TimeSlice(Struct, frozen=True, tag=True):
    """Some whole steps of one rank."""

    spent: tuple[tuple[Site, float, int], ...]  # seconds, and in how many steps
    samples: int
    steps: StepTimes
    collectives: int = 0
    first_slot: int = 0  # a node's ranks take their samples at the same moments
    waited: bytes = b""  # for each slot from there: 1 if it waited for peers
    on_gpu: bool = False
    in_pipeline: bool = False
    has_subgroups: bool = False


class CollectiveTimes(Struct, frozen=True, tag=True):
    """From NCCL's recorder, as shares of the GPU's time. All are 0 if it has no times."""

    steps: int = 0
    longest: float = 0.0  # in each step's longest collective
    total: float = 0.0  # in all of them, also while it computes
    needless: float = 0.0  # of `longest`: beyond what that takes when this rank comes last
    stalled: float = 0.0  # in receives and in collectives of a few numbers, which overlap nothing


Path = tuple[Use, tuple[Frame, ...]]  # the outermost first


class Flames(Struct, frozen=True):
    """Whole stacks, each with its seconds. Frames are listed once."""

    frames: tuple[Frame, ...] = ()
    stacks: tuple[tuple[Use, tuple[int, ...], float], ...] = ()

    @classmethod
    def of(cls, paths: Iterable[tuple[Path, float]], most: int) -> "Flames":
        """Past the `most` commonest, a stack keeps only its use."""
        seconds: Counter[Path] = Counter()
        for path, spent in paths:
            seconds[path] += spent  # type: ignore[assignment]
        for (use, frames), spent in seconds.most_common()[most:]:
            del seconds[use, frames]
            seconds[use, ()] += spent
        places: dict[Frame, int] = {}
        stacks = tuple(
            (use, tuple(places.setdefault(each, len(places)) for each in frames), float(spent))
            for (use, frames), spent in seconds.items()
        )
        return cls(tuple(places), stacks)

    def paths(self) -> Iterator[tuple[Path, float]]:
        for use, places, seconds in self.stacks:
            yield (use, tuple(self.frames[each] for each in places)), seconds


class Burst(Struct, frozen=True, tag=True):
    """The answer to `Order.SAMPLE`."""

    milliseconds: int
    halves: tuple[TimeSlice, TimeSlice]
    flames: Flames
    step_seconds: float | None  # of the last few steps, which may be longer than the burst


class _Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    PLUMBING = enum.auto()  # torch's, Python's or ours


def locate(calls: Sequence[tuple[str, str]]) -> tuple[Use, int | None, int | None, bool]:
    """Of each frame's file and function, the outermost first.

    Gives the use, the indices of a `Site`'s two frames, and whether it is in a pipeline.
    """
    use, line, within, in_pipeline = Use.OTHER, None, None, False
    for index, call in enumerate(calls):
        owner, hint, pipes = _role(call)
        in_pipeline |= pipes
        # An evaluation loads and computes too. But a `train_step` may well load its own batch.
        if hint and (use is Use.OTHER or use is Use.COMPUTE):
            use = hint
        if owner is _Owner.USER:
            line, within = index, None
        elif owner is _Owner.LIBRARY:
            within = index
        if use is Use.EVALUATING:  # the lines beneath it are those of training
            break
    return (use, within, None, in_pipeline) if line is None else (use, line, within, in_pipeline)


def site_of(frames: Sequence[Frame]) -> Site:
    use, *indices, _ = locate([(each.file, each.function) for each in frames])
    return Site(use, *(None if each is None else frames[each] for each in indices))


@functools.lru_cache(maxsize=4096)
def _role(call: tuple[str, str]) -> tuple[_Owner, Use | None, bool]:
    file, name = call[0], ":".join(call)
    owner = _Owner.LIBRARY if is_installed(file) else _Owner.USER
    is_generated = file.startswith("<eval_with_key>") or "/torchinductor_" in file
    is_ours = "/safelaunch_agent/" in file
    if "-packages/torch/" in file or is_pythons(file) or is_ours or is_generated:
        owner = _Owner.PLUMBING
    occupation = occupation_of(*call)
    use = occupation and _USES.get(occupation)
    use = use or (Use.DATA if _LOADS.fullmatch(name) else None)
    use = use or (Use.COMPUTE if _COMPUTES.fullmatch(name) else None)
    return owner, use, bool(_PIPES.fullmatch(name))
