"""What the script itself says of its progress. It imports nothing, since any script may."""

import itertools
from collections.abc import Callable

Sections = dict[int, tuple[str, float | None]]

beats = 0
step: int | None = None
report_sections: Callable[[Sections], None] | None = None  # None outside safelaunch
poll_stop: Callable[[], bool] | None = None

_open_sections: Sections = {}
_numbers = itertools.count()


def enter_section(name: str, timeout: float | None) -> int:
    number = next(_numbers)
    _open_sections[number] = name, timeout
    _report()
    return number


def leave_section(number: int) -> None:
    del _open_sections[number]
    _report()


def _report() -> None:
    if report_sections:
        report_sections(_open_sections.copy())
