"""No two attempts run at once, and no rank is killed for that without need."""

from safelaunch_agent.model.incidents import Cause

SLACK = 1.0
OUTAGES = ("a_lasting_cut", "a_partition", "a_pause", "a_reconnect")


def attempt_starts(world):
    for host in world.hosts.values():
        assert not host.runs_script, f"a rank of {host.name} runs beside the next attempt"


def ranks_have_started(host, placement):
    is_late = placement.attempt < host.world.head.machine.state.attempt_number
    assert not (is_late and host.runs_script), f"{host.name} starts beside the next attempt"


def rank_is_killed(rank):
    """Where no attempt can follow, SIGKILL comes only after the usual grace."""
    world = rank.world
    is_final = world.only_fault(*OUTAGES) and not _could_outlast_a_loss(world)
    if (is_final or world.only_fault("a_cut_during_a_stop")) and not rank.returned:
        had = world.now - rank.signalled_at if rank.was_signalled else 0
        is_enough = had >= world.timeouts.shutdown - SLACK
        assert is_enough, "a rank loses its time to save, though no attempt can follow"


def _could_outlast_a_loss(world):
    if world.head.machine.state.terms.agents is not None and not world.recovers:
        return world.least < len(world.hosts)
    return world.recovers or world.restarts or world.least < world.size


def at_the_end(world):
    is_short = world.longest_outage < world.timeouts.heartbeat - SLACK
    if is_short and world.only_fault(*OUTAGES):
        assert not any(rank.failed or rank.dying for rank in _unplanned(world)), (
            "a short outage costs an attempt"
        )


def _unplanned(world):
    """The ranks of the attempts that did not make way for a node that came late."""
    attempts = world.head.machine.state.history.attempts
    joins = [
        each.number
        for each in attempts
        if each.root_cause and each.root_cause.cause is Cause.NODE_JOINED
    ]
    return [rank for rank in world.all_ranks if rank.attempt not in joins]
