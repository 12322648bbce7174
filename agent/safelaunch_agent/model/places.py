"""Says in one phrase where a stack stands: at which line of the user's, and where in a library.

Under a trainer all of a run is one line of the script, so that line alone says nothing.
"""

import enum
import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

from safelaunch_agent.model.patterns import lazy
from safelaunch_agent.model.stacks import Frame, is_pythons, users_frames

# As in torch, safetensors, numpy, every trainer and most scripts. Not `train_and_save`.
SAVES = lazy(r"_*(async_)?save(z|_(?!for_)\w+)?")


class Occupation(enum.Enum):
    SAVE = "saving"
    RESUME = "loading a checkpoint"
    EVALUATE = "evaluating"
    LOAD_BATCH = "loading a batch"
    BACKWARD = "in its backward pass"
    COMPILE = "compiling"


# Each matches the end of "file:function".
_OCCUPATIONS = {
    Occupation.SAVE: f":{SAVES.pattern}",
    Occupation.RESUME: r":_*(load|restore|resume)\w*_(checkpoint|state)",
    Occupation.EVALUATE: r":_*(evaluate|validate|predict)|/evaluation_loop\.py:.*",
    Occupation.LOAD_BATCH: r"/torch/utils/data/dataloader\.py:.*",
    Occupation.BACKWARD: r":backward",
    Occupation.COMPILE: r"/torch/_dynamo/convert_frame\.py:_compile",
}


class Place(Struct, frozen=True, array_like=True, gc=False):
    line: Frame  # the user's innermost
    within: Frame | None = None  # what that line leaves unsaid
    occupation: Occupation | None = None

    def __str__(self) -> str:
        return f"{self.line}, {self.inside}" if self.within else str(self.line)

    @property
    def inside(self) -> str:
        frame = str(self.within).rpartition("-packages/")[2]
        return f"{self.occupation.value} ({frame})" if self.occupation else f"within {frame}"


def path_of(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    """Equal for stacks at the same place. Python's own frames only tell how a thread waits."""
    return tuple(Frame(f.file, f.line, f.function) for f in frames if not is_pythons(f.file))


def place_of(frames: Sequence[Frame], others: Iterable[Sequence[Frame]] = ()) -> Place | None:
    """`others` are the paths of ranks at the same line, from which the place must differ."""
    if not (path := path_of(frames)):
        return Place(frames[-1]) if frames else None
    line = users_frames(path)[-1]
    beneath = path[len(path) - path[::-1].index(line) :]
    rivals = (each for each in others if each != path)
    nearest = max(rivals, key=lambda each: _count_shared(path, each), default=())
    own = path[_count_shared(path, nearest) :] if nearest else beneath
    # A line that calls torch says what it does.
    if not own or own == (line,) or (not nearest and _package(own[0]) == "torch"):
        return Place(line)
    occupations = ((each, occupation_of(each.file, each.function)) for each in beneath)
    frame, occupation = next((pair for pair in occupations if pair[1]), (None, None))
    if frame not in own:
        unshared = (each for each in own if each not in nearest and each != line)
        in_package = [each for each in unshared if _package(each) == _package(own[0])]
        frame = in_package[-1] if in_package else own[0]
    return Place(line, frame, occupation)


def _count_shared(one: Sequence[Frame], other: Sequence[Frame]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def _package(frame: Frame) -> str:
    _, installed, inner = frame.file.rpartition("-packages/")
    return inner.partition("/")[0] if installed else ""


def occupation_of(file: str, function: str) -> Occupation | None:
    name = f"{file}:{function}"
    return next((each for each, end in _OCCUPATIONS.items() if re.search(f"({end})$", name)), None)
