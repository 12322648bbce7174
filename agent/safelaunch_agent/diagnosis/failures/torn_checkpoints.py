"""Says which checkpoints an attempt has left incomplete, and whether it has failed on one."""

import posixpath
import re
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from safelaunch_agent.model.checkpoints import SET_ASIDE, Torn
from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.wording import numbered, printable, some_of

MOST_SHOWN = 3


def find_failed_on(cause: Incident, earlier: Sequence[Torn]) -> Torn | None:
    """Among those that were there before the attempt: it was loading one, or its error names it."""
    text = "\n".join((cause.what, *cause.details))
    for torn in earlier if cause.exception and not cause.from_outside else ():
        path = printable(torn.path)
        is_named = re.search(rf"(?<![\w.-]){re.escape(posixpath.basename(path))}(?![\w-])", text)
        if is_named or any(f"{each}/".startswith(f"{path}/") for each in cause.loading):
            return torn
    return None


def blame(cause: Incident, torn: Torn) -> Incident:
    folder = shlex.quote(posixpath.join(posixpath.dirname(torn.path), SET_ASIDE))
    aim = (
        "to resume from the one before"
        if torn.has_earlier
        else "no earlier one was found; to go on without it"
    )
    advice = printable(f"{aim}: mkdir -p {folder} && mv {shlex.quote(torn.path)} {folder}")
    found = f"it has failed on the incomplete checkpoint {_describe(torn)}"
    return replace(cause.adding(found), advice=advice)


def describe_losses(torn: Sequence[Torn], nodes: Sequence[NodeSnapshot]) -> list[str]:
    """Of those that the attempt has written, and of the saves that we had to stop."""
    lines = [f"a save was cut off, and has left {_describe(each)}" for each in torn[:MOST_SHOWN]]
    if len(torn) > MOST_SHOWN:
        lines.append(f"{len(torn) - MOST_SHOWN} more checkpoints are incomplete")
    ends = [end for node in nodes for end in node.status.ends if end.cut_save is not None]
    if ends:
        files = some_of(dict.fromkeys(file for end in ends for file in end.cut_save or ()))
        who = numbered("rank", (end.rank for end in ends))
        lines.append(
            f"{who} had not finished saving {files or 'a checkpoint'} by --shutdown-timeout"
        )
    return lines


def _describe(torn: Torn) -> str:
    if torn.cut_off == (posixpath.basename(torn.path),):
        return printable(f"{torn.path}, which ends early")
    flaws = [f"lacks {some_of(torn.missing)}"] if torn.missing else []
    flaws += [f"has only the start of {some_of(torn.cut_off)}"] if torn.cut_off else []
    return printable(f"{torn.path}, which {' and '.join(flaws)}")
