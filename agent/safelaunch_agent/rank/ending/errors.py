"""Sums an exception up: what it says, where it arose, and whether a peer caused it."""

import traceback
from collections.abc import Callable
from types import TracebackType

from msgspec.structs import replace

from safelaunch_agent.model import gpu_faults
from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.rank_messages import Evidence, ScriptError
from safelaunch_agent.model.stacks import Frame, users_frames
from safelaunch_agent.model.torch_errors import kind_of_error
from safelaunch_agent.model.wording import exit_code, printable
from safelaunch_agent.rank.ending import exit_status
from safelaunch_agent.rank.evidence.stacks import LONGEST_TEXT, exception_text, headline, to_frames

LONGEST_CHAIN = 10


def summarise(error: BaseException, find_wait: Callable[[TracebackType], Evidence]) -> ScriptError:
    faults = (
        gpu_faults.in_exception(exception_text(each), _frames(each)) for each in _chain(error)
    )
    return replace(
        _summarise(error, find_wait),
        childs_code=_childs_code(error),
        gpu_fault=next(filter(None, faults), None),
    )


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
        return ScriptError(
            _text(first), Cause.FAILED_WHILE_STOPPING, _frames(first), evidence=evidence
        )
    if first is last:
        return ScriptError(_text(last), kinds[0], _frames(last), _gpus_words(last), evidence)
    if isinstance(last, SystemExit):
        return ScriptError(
            _text(first), kinds[0], _frames(first), (f"it then {_text(last)}",), evidence
        )
    origin = "".join(f" at {frame}" for frame in users_frames(_frames(first))[-1:])
    return ScriptError(
        _text(last), kinds[0], _frames(last), (f"it began with {_text(first)}{origin}",), evidence
    )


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
