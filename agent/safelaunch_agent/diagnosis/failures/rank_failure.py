"""Says whether and how one rank has failed, from its exception, its exit and its crash."""

import re
import signal
from collections.abc import Sequence

from msgspec.structs import replace

from safelaunch_agent.model import gpu_faults
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.messages import Interruption, RankEnd
from safelaunch_agent.model.origins import origin_of
from safelaunch_agent.model.places import place_of
from safelaunch_agent.model.rank_messages import ScriptError
from safelaunch_agent.model.rank_state import RankState
from safelaunch_agent.model.stacks import ThreadStack, is_pythons, users_frames
from safelaunch_agent.model.wording import describe_end, duration, exit_code

CHILDS_ERRORS = re.compile(r"DataLoader worker|BrokenProcessPool|ProcessExitedException")
SAME_TEXT = 100  # characters; both texts may have been cut short


def failure_of(rank: RankState) -> Incident | None:
    if rank.treatment.failure:
        return rank.treatment.failure
    returncode = _own_returncode(rank)
    if not returncode:
        if departure := rank.departure:
            kind = Cause.MAY_HAVE_LEFT_EARLY if departure.on_a_guess else Cause.LEFT_EARLY
            return Incident(
                kind, rank.host, departure.what, rank=rank.rank, advice=departure.advice
            )
        return None
    crash = rank.exit.crash.frames if rank.exit.crash else ()
    native = rank.exit.fatal_error or ScriptError(describe_end(returncode))
    error = rank.error or replace(native, frames=native.frames or crash)
    message = "\n".join((error.text, *error.details))
    error = _add_last_place(_follow_into_child(error, rank.exit.dead), rank)
    cause, what, details = error.kind, error.text, error.details
    if rank.exit.memory_kill and exit_code(returncode) == 128 + signal.SIGKILL:
        cause, what = Cause.OUT_OF_MEMORY, f"ran out of memory ({rank.exit.memory_kill})"
    elif rank.exit.memory_kill and cause is Cause.RANK_FAILED:
        details += (f"the kernel's OOM killer has killed a process ({rank.exit.memory_kill})",)
    if cause is Cause.RANK_FAILED and rank.treatment.signals - {signal.SIGKILL}:
        cause = Cause.FAILED_WHILE_STOPPING
    from_outside = (
        error.from_outside
        or native.from_outside  # a script may log its error, and only later exit with a bare code
        or rank.exit.dead_from_outside
        or gpu_faults.is_networks_fault(error.gpu_fault)
    )
    return Incident(
        cause,
        rank.host,
        what,
        exit_code(returncode),
        rank.rank,
        gpu_fault=error.gpu_fault,
        frames=users_frames(error.frames),
        details=details,
        from_outside=from_outside and cause is not Cause.OUT_OF_MEMORY,
        exception=error.exception,
        message=message,
        childs_signal=error.childs_signal,
        paths=error.paths,
        origin=origin_of(error.frames) if error.frames else None,
        ddp=error.ddp,
        relayed=error.relayed,
        compared=_ranks_compared(error, rank.rank) if cause is Cause.RANK_FAILED else (),
    )


def _add_last_place(error: ScriptError, rank: RankState) -> ScriptError:
    """For a rank that has ended without a word. Past its last line there is no place to tell."""
    stack, heard_at = rank.exit.last_stack, rank.progress.heard_at
    in_script = rank.returned is None and not all(is_pythons(each.file) for each in stack)
    if error.frames or heard_at is None or not in_script:
        return error
    seen = f"it was last seen at {place_of(stack)}, {duration(rank.moments['exited'] - heard_at)}"
    return replace(error, frames=stack, details=(*error.details, f"{seen} before its end"))


def _ranks_compared(error: ScriptError, own: int) -> tuple[int, ...]:
    named = {own if each is None else each for each in error.ranks_named}
    return tuple(sorted(named)) if len(named) == 2 else ()


def _follow_into_child(error: ScriptError, dead: Sequence[ThreadStack]) -> ScriptError:
    """An error that only passes a child's on gets that child's line, as its innermost frame."""
    child = next((each for each in reversed(dead) if each.in_child), None)
    # A worker that dies as it hands a batch over leaves only an EOFError or the like.
    in_handover = any("/multiprocessing/" in frame.file for frame in error.frames[-1:])
    if child is None or not (in_handover or CHILDS_ERRORS.search(error.text)):
        return error
    frames = users_frames(error.frames) + users_frames(child.frames)
    if child.died_of not in signal.Signals.__members__:
        is_passed_on = child.died_of[:SAME_TEXT] in error.text
        return replace(error, frames=frames) if is_passed_on else error
    place = "".join(f" at {frame}" for frame in frames[-1:])
    what = f"its {child.name} was killed by {child.died_of}{place}"
    details, number = (f"the rank then raised {error.text}",), signal.Signals[child.died_of]
    return ScriptError(what, frames=frames, details=details, childs_signal=number)


def _own_returncode(rank: RankState) -> int | None:
    """The process's code, unless we had a hand in it: then the script's."""
    returncode = rank.exit.returncode
    ended_by_us = rank.treatment.dismissals or -(returncode or 0) in rank.treatment.signals
    return rank.status if ended_by_us or not returncode else returncode


def end_of(rank: RankState) -> RankEnd:
    returncode = rank.exit.returncode
    if returncode is None:
        how = "was not seen to end"
    elif -returncode in rank.treatment.signals:
        how = f"{describe_end(returncode)} from safelaunch"
    else:
        error = rank.error or rank.exit.fatal_error
        how = error.text if error and returncode else describe_end(returncode)
    calls = rank.stop_calls
    return RankEnd(
        rank.rank,
        returncode,
        how,
        rank.moments,
        calls.has_heeded,
        rank.last_progress,
        rank.progress.beat.step,
        _interruption(rank),
        rank.treatment.cut_save if returncode else None,
        has_work_left=bool(rank.returned and rank.returned.has_work_left),
        made_no_step=calls.asks and calls.warned and not calls.made,
    )


def _interruption(rank: RankState) -> Interruption:
    number = -(rank.exit.returncode or 0)
    if signal.SIGKILL in {number, *rank.treatment.signals}:  # a wrapper may have ended before that
        return Interruption.KILLED
    if number <= 0:
        return Interruption.NONE
    # After a KeyboardInterrupt, Python finalises and then sends itself the signal.
    had_ended = rank.finalizing and number != signal.SIGINT
    return Interruption.AFTER_SCRIPT if had_ended else Interruption.IN_SCRIPT
