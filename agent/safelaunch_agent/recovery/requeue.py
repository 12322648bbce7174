"""Decides on a requeue for other nodes: which to ask for, and when a survivor must ask."""

import bisect
import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass

from safelaunch_agent.model.slurm_states import NodesWanted, QueueState

FIRST_PAUSE = 4.0
KILL_FOLLOWS_LOSS_WITHIN = 30.0


class Duty(enum.Enum):
    WAIT = "nothing is known yet"
    LEAVE = "the job is in other hands, or over"
    REQUEUE = "the batch host is lost"


@dataclass(frozen=True)
class SlurmsView:
    state: QueueState
    was_requeued: bool
    has_batch_host: bool  # among its nodes
    batch_host_is_silent: bool = False  # not known where the site hides its nodes
    killed_after_loss: float | None = None  # seconds from a node's loss to the script's SIGKILL


def duty_of_survivor(view: SlurmsView) -> Duty:
    """For an agent that has lost the head under `--recover`.

    With `--no-kill`, SLURM does not requeue a job whose batch host is lost, so a survivor must. But
    it cannot tell a dead head from a cut in its own line, and so it takes SLURM's word for it.
    """
    if view.was_requeued:
        return Duty.LEAVE
    if view.state in (QueueState.RUNNING, QueueState.SUSPENDED):
        return Duty.REQUEUE if view.batch_host_is_silent or not view.has_batch_host else Duty.WAIT
    # On a node that is set DOWN and still answers, SLURM kills the script, and so ends the job.
    delay = view.killed_after_loss
    is_for_loss = delay is not None and delay <= KILL_FOLLOWS_LOSS_WITHIN
    return Duty.REQUEUE if is_for_loss and not view.has_batch_host else Duty.LEAVE


def pause_between_looks(turn: int) -> float:
    """However many survive, together they ask under three times as often as the first."""
    return float(FIRST_PAUSE * (1 + turn) ** 1.5)


def choose_nodes(
    wanted: NodesWanted,
    allocated: Collection[str],
    bad: Collection[str],
    least: int,
    can_serve: Callable[[NodesWanted], bool],
) -> NodesWanted | None:
    """As many as can be had without the `bad` ones, so that the job never waits for ever.

    None if that is fewer than the `least`.
    """
    named = tuple(each for each in wanted.named if each not in bad)
    excluded = tuple(dict.fromkeys([*wanted.excluded, *bad]))
    # No other node stands in for one that the user has named: it may hold the data.
    unnamed = max(wanted.count - len(wanted.named), 0)
    most = min(wanted.count, len(named) + unnamed)
    # The job's own good nodes need no question, even if SLURM has them drained for a while.
    proven = len(set(allocated).difference(bad))

    def is_too_many(count: int) -> bool:
        return count > proven and not can_serve(NodesWanted(count, named, excluded))

    counts = range(min(least, wanted.count), most + 1)
    if counts and is_too_many(most):
        counts = counts[: bisect.bisect_left(counts[:-1], True, key=is_too_many)]
    return NodesWanted(counts[-1], named, excluded) if counts else None
