"""What must hold of hangs: none is made up, and a real one is named in time."""

from safelaunch_agent.model.incidents import Cause
from simulation.training import TORCHS_TIMEOUT

COARSENESS = 1.5  # progress is known only by beats, and these only by a status
TIME_TO_TELL = 5.0  # for evidence, stacks, and their way to the head
TIME_TO_PROVE = 8.0


def attempt_ends(world, attempt, incidents):
    training, timeouts = world.trainings.get(attempt), world.timeouts
    ranks = {rank.number: rank for rank in world.ranks_of(attempt)}
    for incident in incidents:
        if incident.cause is Cause.HANG:
            limit = timeouts.hang - COARSENESS
            is_real = training and (training.is_deadlocked or training.longest_stall >= limit)
        elif incident.cause is Cause.RANK_FAILED and not ranks[incident.rank].failed:
            is_real = ranks[incident.rank].longest_freeze >= timeouts.heartbeat - COARSENESS
        else:
            continue
        assert not timeouts.only_warns, f"a hang ends a job that only wants warnings: {incident}"
        assert is_real, f"a healthy job is ended: {incident}"


def at_the_end(world):
    if world.only_fault("a_slow_rank", "a_suspension", "a_rank_lingers"):
        cause = world.head.verdict.root_cause
        assert cause is None or cause.cause is Cause.CUT_SHORT, "a job that is only slow fails"
        ran = {rank.attempt for rank in world.all_ranks if not rank.checking}
        was_cut = {rank.attempt for rank in world.all_ranks if rank.lost_work} & ran
        assert was_cut <= {max(ran, default=0)}, "a job is restarted for a cut"
    if world.culprit and world.only_fault(*_TIME_TO_END):
        _assert_is_named(world, *world.culprit)


def _assert_is_named(world, rank, struck_at):
    head, fault = world.head, world.faults[0][0]
    limit = _TIME_TO_END[fault](world.timeouts, rank.training.size)
    cause = head.machine.state.history.attempts[rank.attempt].root_cause
    if limit is None or (cause and cause.cause is Cause.NODE_JOINED):
        return
    took = head.stopped_at[rank.attempt] - struck_at
    assert cause and took <= limit + TIME_TO_TELL, f"{fault} is not ended in time"
    # Of two ranks that disagree, neither is the odd one.
    is_a_tie = fault == "a_deadlock" and rank.training.size == 2
    named = cause.suspects if is_a_tie else [cause.rank]
    assert rank.number in named, f"rank {rank.number} is not named: {cause}"
    if limit == TORCHS_TIMEOUT:
        assert any(each.startswith("warning") for each in head.notices), "a long wait is silent"


def _for_stall(timeouts, size):
    if timeouts.ends_hangs and not timeouts.only_warns:
        return timeouts.hang
    return TORCHS_TIMEOUT if size > 1 else None


# None where only the user ends it.
_TIME_TO_END = {
    "a_rank_stalls": _for_stall,
    "a_deadlock": lambda timeouts, _: TORCHS_TIMEOUT if timeouts.only_warns else TIME_TO_PROVE,
    "a_rank_is_stopped": lambda timeouts, _: None if timeouts.only_warns else timeouts.heartbeat,
    "a_rank_ends_early": lambda timeouts, _: timeouts.barrier,
}
