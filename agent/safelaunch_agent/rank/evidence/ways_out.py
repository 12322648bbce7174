"""Finds why a rank's wait may be no proof of a deadlock. The agent adds what the source shows."""

import sys
from collections.abc import Sequence
from types import FunctionType

from msgspec.structs import replace

from safelaunch_agent.model.rank_messages import Evidence
from safelaunch_agent.model.waits import Escape, WayOut
from safelaunch_agent.model.wording import printable
from safelaunch_agent.rank import torch_private
from safelaunch_agent.rank.evidence.positions import Position
from safelaunch_agent.rank.torch_private import AfterTimeout, Group

LEAVES_PROCESS = {"exit", "_exit", "execv", "execve", "execl"}
LONGEST_CHAIN = 4


def add_to(
    evidence: Evidence, main: Position, others: list[Position], sure: bool, groups: Sequence[Group]
) -> Evidence:
    """`sure` says that the main thread waits for its peers, and not for something else."""
    on_device = all(wait.on_device for wait in evidence.waits)
    after = torch_private.after_nccl_timeout(groups) if on_device else AfterTimeout.RAISES
    raises = after is AfterTimeout.RAISES
    thread = next((each for each in others if each.is_scripts_thread), None)
    ways = [
        thread and WayOut(Escape.THREAD, printable(thread.place)),
        not sure and WayOut(Escape.OTHER_WAIT, printable(main.place)),
        after is AfterTimeout.GOES_ON and WayOut(Escape.OUTLIVES_TIMEOUT),
        raises and _may_exit(sys.excepthook) and WayOut(Escape.EXCEPTHOOK),
    ]
    return replace(
        evidence,
        way_out=next((way for way in ways if isinstance(way, WayOut)), None),
        guarded_lines=main.guarded_lines if raises else (),
    )


def _may_exit(hook: object, depth: int = 0) -> bool:
    """A hook keeps the one before it in its closure, as torch's does."""
    hook = getattr(hook, "__func__", hook)
    if not isinstance(hook, FunctionType) or depth > LONGEST_CHAIN:
        return False
    if LEAVES_PROCESS.intersection(hook.__code__.co_names):
        return True
    try:
        earlier = [cell.cell_contents for cell in hook.__closure__ or ()]
    except ValueError:  # an empty cell
        return False
    return any(_may_exit(each, depth + 1) for each in earlier if callable(each))
