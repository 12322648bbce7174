"""What the script itself says of its progress. It imports little, since any script may."""

import _thread
import time
from collections import deque
from collections.abc import Callable

Sections = dict[int, tuple[str, float | None]]

beats = 0
step: int | None = None
has_work_left = False  # a callback of ours ends the script
sections: tuple[int, Sections] = 0, {}  # how often they have changed, and those that are open

steps = 0
step_ends: deque[float] = deque(maxlen=4096)
step_counter = 0  # the source that has counted the last one
_have_stepped: set[int] = set()

# None outside safelaunch.
report_sections: Callable[[], None] | None = None
poll_stop: Callable[[], bool] | None = None

_lock = _thread.RLock()


def note_step(source: int) -> None:
    """A script may have several optimizers, and call `heartbeat()` too. The first of them that
    comes again begins the next step."""
    global steps, step_counter
    if source in _have_stepped or not _have_stepped:
        _have_stepped.clear()
        step_ends.append(time.monotonic())
        steps, step_counter = steps + 1, source
    _have_stepped.add(source)


def own_step() -> int | None:
    """The script's last, if a message can hold it."""
    return step if -(2**63) <= (step or 0) < 2**63 else None


def enter_section(name: str, timeout: float | None) -> int:
    global sections
    with _lock:
        number = sections[0] + 1
        sections = number, sections[1] | {number: (name, timeout)}
    _report(timeout)
    return number


def leave_section(number: int) -> None:
    global sections
    with _lock:
        rest = sections[1].copy()
        _, timeout = rest.pop(number)
        sections = sections[0] + 1, rest
    _report(timeout)


def _report(timeout: float | None) -> None:
    """A limit cannot wait for the next beat, which a call that holds the GIL would keep back."""
    if report_sections and timeout is not None:
        report_sections()
