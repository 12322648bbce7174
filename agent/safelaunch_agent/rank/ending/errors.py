"""Sums an exception up: what it says, where it arose, and whether a peer caused it."""

import traceback
from collections.abc import Callable, Iterator
from types import TracebackType

from msgspec.structs import replace

from safelaunch_agent.model import error_kinds, gpu_faults
from safelaunch_agent.model.error_kinds import kind_of_error
from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.rank_messages import Evidence, ScriptError
from safelaunch_agent.model.stacks import Frame, users_frames
from safelaunch_agent.model.wording import exit_code, printable
from safelaunch_agent.rank.ending import error_paths, exit_status
from safelaunch_agent.rank.evidence import ddp
from safelaunch_agent.rank.evidence.positions import Position
from safelaunch_agent.rank.evidence.stacks import LONGEST_TEXT, exception_text, headline, to_frames

LONGEST_CHAIN = 10
MOST_RELATIVES = 200


def summarise(error: BaseException, find_wait: Callable[[TracebackType], Evidence]) -> ScriptError:
    faults = (
        gpu_faults.in_exception(exception_text(each), _frames(each)) for each in _chain(error)
    )
    trace = _chain(error)[0].__traceback__
    return replace(
        _summarise(error, find_wait),
        childs_code=_childs_code(error),
        paths=error_paths.find(_chain(error)),
        gpu_fault=next(filter(None, faults), None),
        from_outside=any(map(_is_from_outside, _relatives(error))),
        ddp=ddp.of_wrapping(Position.of_traceback(trace)) if trace else None,
        ranks_named=error_kinds.ranks_named(_own_words(_chain(error)[0])),
        relayed=error_kinds.ranks_relayed(_own_words(error)),
        errno=error_kinds.what_ran_out("".join(map(exception_text, _relatives(error)))),
    )


def _relatives(error: BaseException) -> Iterator[BaseException]:
    """Also those that a traceback hides: libraries wrap a connection's error `from None`."""
    found = {id(error): error}
    unseen = [error]
    while unseen:
        yield (error := unseen.pop())
        # A group has its members in a sequence among its arguments, and `URLError` its reason.
        held = (x for each in error.args for x in (each if type(each) in (list, tuple) else [each]))
        for other in (error.__cause__, error.__context__, *held):
            has_room = len(found) < MOST_RELATIVES
            if isinstance(other, BaseException) and id(other) not in found and has_room:
                unseen.append(found.setdefault(id(other), other))


def _is_from_outside(error: BaseException) -> bool:
    """One from another process, as a loader's worker, has the original's traceback as its text."""
    types = [each.__name__ for each in type(error).__mro__]
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_so_itself = error_kinds.is_from_outside(types, _own_words(error), "".join(files[-1:]))
    return is_so_itself or error_kinds.any_from_outside(exception_text(error))


def _own_words(error: BaseException) -> str:
    return exception_text(error).partition("Traceback (most recent call last)")[0]


def _childs_code(error: BaseException) -> int | None:
    """The exit code of a subprocess that the error may only pass on."""
    code = vars(error).get("returncode")
    code = error.code if isinstance(error, SystemExit) else code
    return exit_code(code) & 0xFF if isinstance(code, int) else None


def _summarise(error: BaseException, find_wait: Callable[[TracebackType], Evidence]) -> ScriptError:
    chain = _chain(error)
    kinds = [kind_of_error(exception_text(each)) for each in chain]
    torchs = next(
        (each for each, kind in zip(chain, kinds, strict=True) if kind is not Cause.RANK_FAILED),
        None,
    )
    evidence = find_wait(torchs.__traceback__) if torchs and torchs.__traceback__ else None
    first, last = chain[0], chain[-1]
    if torchs and torchs is not first:
        # A collective in a `finally` block has failed too. The first error is the likelier cause.
        kind, told, details = Cause.FAILED_WHILE_STOPPING, first, tuple[str, ...]()
    elif first is last:
        kind, told, details = kinds[0], last, _gpus_words(last)
    elif isinstance(last, SystemExit):
        kind, told, details = kinds[0], first, (f"it then {_text(last)}",)
    else:
        origin = "".join(f" at {frame}" for frame in users_frames(_frames(first))[-1:])
        kind, told, details = kinds[0], last, (f"it began with {_text(first)}{origin}",)
    is_bare_exit = isinstance(told, SystemExit) and isinstance(told.code, int)
    name = "" if is_bare_exit else printable(type(told).__name__)
    return ScriptError(_text(told), kind, _frames(told), details, evidence, exception=name)


def _chain(error: BaseException) -> list[BaseException]:
    """The earliest first, as a traceback prints them."""
    chain = [error]
    while len(chain) < LONGEST_CHAIN:
        hidden = error.__suppress_context__ and not isinstance(error, SystemExit)
        earlier = error.__cause__ or (None if hidden else error.__context__)
        if earlier is None or isinstance(earlier, StopIteration):
            break
        chain.append(error := earlier)
    return chain[::-1]


def _text(error: BaseException) -> str:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return f"exited with code {error.code & 0xFF}"
    return headline(error)


def _gpus_words(error: BaseException) -> tuple[str, ...]:
    line = printable(gpu_faults.telling_line(exception_text(error))[:LONGEST_TEXT])
    return (line,) if line not in headline(error) else ()


def _frames(error: BaseException) -> tuple[Frame, ...]:
    frames = to_frames(traceback.walk_tb(error.__traceback__)) or exit_status.frames_of(error)
    if isinstance(error, SyntaxError) and isinstance(error.lineno, int) and error.filename:
        source = printable(str(error.text or "").strip()[:LONGEST_TEXT])
        frames += (Frame(printable(str(error.filename)), error.lineno, "<module>", source),)
    return frames
