"""The exceptions that a caller of torch's `elastic_launch` gets from ours."""

import os
import signal
from typing import Any

from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.outcome import JobOutcome
from safelaunch_agent.model.wording import exit_code

UNKNOWN = -1  # the local rank and pid of a rank on another node


class Unsupported(TypeError):
    """For what torch's can do and ours cannot. It is raised before anything has started."""


def for_outcome(name: str, outcome: JobOutcome, is_function: bool) -> Exception:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    cause = outcome.verdict.root_cause
    assert cause
    if cause.cause is Cause.SIGNAL:
        return _stopped(cause.exit_code - 128)
    if cause.cause is Cause.JOIN_TIMEOUT:
        from torch.distributed.elastic.rendezvous import RendezvousTimeoutError

        return RendezvousTimeoutError(cause.in_full())  # type: ignore[no-any-return]
    own = [each.rank for each in outcome.own_ranks]
    first = next(iter((*cause.suspects, *own, *outcome.returncodes)), None)
    if (
        cause.cause in (Cause.BAD_INPUT, Cause.PAUSED)
        or (root := first if cause.rank is None else cause.rank) is None
    ):
        return RuntimeError(f"safelaunch: {outcome.verdict.describe()}")
    failures = {root: _failure(outcome, root, cause.in_full().replace("\n", "\n  "))}
    if is_function:  # which torch runs under @record
        extra = {"py_callstack": cause.in_full(), "timestamp": str(failures[root].timestamp)}
        failures[root].message = {"message": cause.what, "extraInfo": extra}
    for rank in own:
        if rank != root and outcome.returncodes.get(rank):
            failures[rank] = _failure(outcome, rank, "it ended after the root cause")
            failures[rank].timestamp += 1  # torch takes the earliest for the root cause
    return ChildFailedError(name, failures)  # type: ignore[no-any-return]


def for_silence(returncode: int) -> Exception:
    """For a `safelaunch` that has ended before the job began, or was killed."""
    if exit_code(returncode) - 128 in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        return _stopped(exit_code(returncode) - 128)
    return RuntimeError(f"safelaunch ended with code {exit_code(returncode)}; see its lines above")


def _stopped(number: int) -> Exception:
    from torch.distributed.elastic.multiprocessing.api import SignalException

    text = f"Process {os.getpid()} got signal: {number}"
    return SignalException(text, sigval=signal.Signals(number))  # type: ignore[no-any-return]


def _failure(outcome: JobOutcome, rank: int, message: str) -> Any:
    from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

    own = next((each for each in outcome.own_ranks if each.rank == rank), None)
    failure = ProcessFailure(
        local_rank=own.local_rank if own else UNKNOWN,
        pid=(own and own.pid) or UNKNOWN,
        exitcode=outcome.returncodes.get(rank) or outcome.verdict.exit_code,
        error_file="",
    )
    failure.message = message
    return failure
