"""Says which checkpoints an attempt has left incomplete, and whether it has failed on one."""

import posixpath
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from safelaunch_agent.model.checkpoints import SET_ASIDE, SHARDS_INDEX, Torn
from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.wording import numbered, printable, some_of

MOST_SHOWN = 3


def find_failed_on(cause: Incident, earlier: Sequence[Torn]) -> Torn | None:
    """Among those that were there before the attempt."""
    if cause.paths is None or not cause.exception or cause.from_outside:
        return None
    for torn in earlier:
        paths = cause.paths.named + (cause.paths.loading if torn.is_certain else ())
        if any(f"{each}/".startswith(printable(f"{torn.path}/")) for each in paths):
            return torn
        if torn.pointer == torn.path and printable(posixpath.dirname(torn.path)) in paths:
            return torn  # a loader is given the folder, and finds the pointer by itself
    return None


def blame(cause: Incident, torn: Torn) -> Incident:
    found = [f"it has failed on the incomplete checkpoint {_describe(torn)}"]
    if torn.last_whole and not (torn.has_earlier or torn.pointer):
        found.append(printable(f"the newest whole checkpoint beside it is {torn.last_whole}"))
    return replace(cause.adding(*found), advice=printable(_advise(torn)))


def _advise(torn: Torn) -> str:
    if torn.pointer and torn.last_whole:
        return f"to resume from the one before, point {torn.pointer} at {torn.last_whole}"
    aim = "to resume from the one before"
    aim = aim if torn.can_be_set_aside else "to go on without it, perhaps from step 0"
    folder = shlex.quote(posixpath.join(posixpath.dirname(torn.path), SET_ASIDE))
    return f"{aim}: mkdir -p {folder} && mv {shlex.join((torn.path, *torn.companions))} {folder}"


def describe_losses(torn: Sequence[Torn], nodes: Sequence[NodeSnapshot]) -> list[str]:
    """Of those that the attempt has written, and of the saves that we had to stop."""
    lines = list(map(_describe_loss, torn[:MOST_SHOWN]))
    if len(torn) > MOST_SHOWN:
        lines.append(f"{len(torn) - MOST_SHOWN} more checkpoints are incomplete")
    ends = [end for node in nodes for end in node.status.ends if end.cut_save is not None]
    if ends:
        files = some_of(dict.fromkeys(file for end in ends for file in end.cut_save or ()))
        who = numbered("rank", (end.rank for end in ends))
        lines.append(f"{who} had not finished saving {files or 'a checkpoint'} in time")
    return lines


def _describe_loss(torn: Torn) -> str:
    if torn.is_certain:
        return f"a save was cut off, and has left {_describe(torn)}"
    return f"a save may have been cut off in {_describe(torn)}, unlike the one before"


def _describe(torn: Torn) -> str:
    if torn.cut_off == (posixpath.basename(torn.path),):
        return printable(f"{torn.path}, which ends early")
    flaws = [f"lacks {some_of(torn.missing)}"] if torn.missing else []
    flaws += [f"has only the start of {some_of(torn.cut_off)}"] if torn.cut_off else []
    why = ", as a distributed checkpoint needs every rank" * (SHARDS_INDEX in torn.missing)
    return printable(f"{torn.path}, which {' and '.join(flaws)}{why}")
