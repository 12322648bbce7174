"""No two attempts run at once, and no rank is killed for that without need."""

from safelaunch_agent.model.incidents import Cause

SLACK = 1.0  # of an outage that must cost nothing


def _runs_script(host):
    return (host.live_ranks or host.has_descendants) and not host.ranks[0].checking


def attempt_starts(world):
    for host in world.hosts.values():
        assert not _runs_script(host), f"a rank of {host.name} runs beside the next attempt"


def ranks_have_started(host, placement):
    is_late = placement.attempt < host.world.head.machine.state.attempt
    assert not (is_late and _runs_script(host)), f"{host.name} starts beside the next attempt"


def rank_is_killed(rank):
    """Where no node can be lost for the job to go on, SIGKILL comes only after the usual grace."""
    world = rank.world
    may_go_on = world.recovers or world.restarts or world.least < max(world.size, len(world.hosts))
    if world.head.machine.state.job.agents is not None and not world.recovers:
        may_go_on = world.least < len(world.hosts)
    if (
        not may_go_on
        and rank.running
        and world.only_fault("a_lasting_cut", "a_partition", "a_pause")
    ):
        assert rank.was_signalled, "a rank loses its time to save, though no attempt can follow"


def at_the_end(world):
    is_short = world.longest_outage < world.timeouts.heartbeat - SLACK
    if is_short and world.only_fault("a_pause", "a_partition", "a_reconnect"):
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
