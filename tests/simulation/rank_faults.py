"""What may befall a rank that trains."""

from safelaunch_agent.model.ctl_messages import CtlRequest, Verb

SLOWEST_STEP = 10.0  # just within the hang timeout
SUSPENSION = 14.0
USERS_PATIENCE = 30.0


def _victim(world, host, needs_peers=False):
    """None if the host runs no script just now."""
    ranks = [each for each in host.ranks if each.running and not each.checking]
    ranks = [each for each in ranks if each.training.size > needs_peers]
    return world.random.choice(ranks) if ranks else None


def _doom(world, rank):
    """Under some options nothing ends a hang but the user."""
    world.culprit = rank, world.now
    stop = CtlRequest("", Verb.STOP)
    world.after(USERS_PATIENCE, lambda: rank.alive and world.head.obey_ctl(stop))


def a_slow_rank(world, host):
    def dawdle():
        rank.is_busy = world.random.random() < 0.5
        rank.later(SLOWEST_STEP * world.random.choice([1, world.random.random()]), rank.call)

    if rank := _victim(world, host):
        rank.instead_of_next_call = dawdle


def a_rank_stalls(world, host):
    def stall():
        # A rank that spins looks healthy, unless another waits for it.
        rank.is_busy = rank.training.size > 1 and world.random.random() < 0.5
        _doom(world, rank)

    if rank := _victim(world, host):
        rank.instead_of_next_call = stall


def a_deadlock(world, host):
    def go_astray():
        rank.training.is_deadlocked = True
        _doom(world, rank)
        rank.call(**world.random.choice([{"operation": "broadcast"}, {"in_other_group": True}]))

    if rank := _victim(world, host, needs_peers=True):
        rank.instead_of_next_call = go_astray


def a_rank_ends_early(world, host):
    def leave():
        _doom(world, rank)
        rank.finish()

    if rank := _victim(world, host, needs_peers=True):
        rank.instead_of_next_call = leave


def a_rank_is_stopped(world, host):
    if rank := _victim(world, host):
        rank.freeze()
        if world.random.random() < 0.3:
            world.after(world.random.random() * (world.timeouts.heartbeat - 1), rank.thaw)
        else:
            _doom(world, rank)


def a_suspension(world, host):
    """As SLURM's: every agent and every rank stands still, for longer than any limit."""

    def resume():
        world.resume()
        for each in hosts:
            each.resume()
        for rank in ranks:
            rank.thaw()

    if world.suspended_at is None:
        hosts = list(world.hosts.values())
        ranks = [rank for each in world.trainings.values() for rank in each.ranks]
        world.suspended_at = world.now
        for each in hosts:
            each.pause()
        for rank in ranks:
            rank.freeze()
        world.after(SUSPENSION, resume)


RANK_FAULTS = [
    *(a_slow_rank, a_slow_rank, a_slow_rank, a_suspension),
    *(a_rank_stalls, a_rank_stalls, a_deadlock, a_rank_ends_early, a_rank_is_stopped),
]
