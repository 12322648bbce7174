"""What the script itself says of its progress. It imports little, since any script may."""

import _thread
from collections.abc import Callable

Sections = dict[int, tuple[str, float | None]]

beats = 0
step: int | None = None
has_work_left = False  # a callback of ours ends the script
sections: tuple[int, Sections] = 0, {}  # how often they have changed, and those that are open

# None outside safelaunch.
report_sections: Callable[[], None] | None = None
poll_stop: Callable[[], bool] | None = None

_lock = _thread.RLock()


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
