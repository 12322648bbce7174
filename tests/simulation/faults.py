"""What may befall a simulated job, at any moment of its life."""

import signal

from safelaunch_agent.model import events


def schedule(world):
    """Returns the time by which the last fault is over."""
    count = world.random.choice([0, 1, 1, 2, 2, 3, 5])
    times = [world.random.random() * world.random.choice([4, 8, 16]) for _ in range(count)]
    for time in times:
        world.after(time, _strike, world, world.random.choice(FAULTS))
    return max(times, default=0) + LONGEST


def _strike(world, fault):
    host = world.random.choice(list(world.hosts.values()))
    world.log(host, "suffers", fault.__name__)
    world.faults.append((fault.__name__, host))
    fault(world, host)


def _duration(world):
    return world.random.random() * world.random.choice([3, LONGEST])


def a_rank_crashes(world, host):
    for rank in host.live_ranks[:1]:
        rank.exit(world.random.choice([1, 7, -signal.SIGKILL]))


def the_agent_is_killed(world, host):
    host.kill(with_guard=False)


def the_agent_and_guard_are_killed(world, host):
    host.kill(with_guard=True)


def the_store_dies(world, host):
    world.head.end_store(world.head.store_number)


def a_pause(world, host):
    host.pause()
    world.after(_duration(world), host.resume)


def a_partition(world, host):
    up, down = (host.name, "node0"), ("node0", host.name)
    cuts = world.random.choice([{up}, {down}, {up, down}])
    world.cuts |= cuts
    if world.random.random() < 0.7:
        world.after(_duration(world), world.cuts.difference_update, cuts)


def a_reconnect(world, host):
    if host is not world.head.host:
        world.head.handle(events.HungUp(host.name))


def a_stop_signal(world, host):
    signalled = events.Signalled(world.random.choice([signal.SIGTERM, signal.SIGINT]))
    for each in world.random.choice([[host], [host, host], world.hosts.values()]):
        world.after(world.moment(), each.handle, signalled)


def a_preemption(world, host):
    host.handle(events.Signalled(signal.SIGTERM))


def a_bad_gpu(world, host):
    host.is_unfit = True


def a_warning(world, host):
    host.handle(events.Signalled(signal.SIGUSR1))


def a_node_joins(world, host):
    world.add_host(delay=0)


LONGEST = 14
FAULTS = [
    *(a_rank_crashes, a_rank_crashes, the_store_dies),
    *(the_agent_is_killed, the_agent_and_guard_are_killed),
    *(a_pause, a_partition, a_partition, a_reconnect),
    *(a_stop_signal, a_preemption, a_warning, a_node_joins, a_bad_gpu),
]
