"""What may befall a simulated job, at any moment of its life."""

import math
import signal

from safelaunch_agent.model import events
from safelaunch_agent.model.ctl_messages import CtlRequest, Verb
from safelaunch_agent.model.events import Signalled, Source
from safelaunch_agent.model.outlook import Hold
from simulation import slurm
from simulation.checkpoints import CHECKPOINT_FAULTS
from simulation.etcd import ETCD_FAULTS
from simulation.outages import OUTAGES
from simulation.rank_faults import RANK_FAULTS


def schedule(world):
    """Returns their names, and the time by which the last is over."""
    random = world.random
    count = random.choice([0, 1, 1, 2, 2, 3, 5])
    plan = [(random.random() * random.choice([4, 8, 16]), FAULTS) for _ in range(count)]
    if world.trains:  # its own faults need a running rank, and some are to come alone
        plan = [(1 + random.random() * 3, RANK_FAULTS), *plan[1:]]
        plan += [(random.random() * 8, RANK_FAULTS)] * (count > 2)
    if world.recovers and not world.trains:
        plan = [(time, random.choice([FAULTS, NODE_FAULTS])) for time, _ in plan]
        if random.random() < 0.3:
            plan = [(0, [a_flaky_node, bad_code]), *plan[1:]]
        elif random.random() < 0.25:
            plan = [(0, OUTAGES), *plan[1:]]
    elif world.has_long_attempt and not world.trains:
        plan = [(1 + random.random() * 2, SILENCES), *plan[1:]]
    if world.may_be_preempted and random.random() < 0.7:
        plan = [(random.random() * random.choice([1, 4]), [slurm.slurm_preempts]), *plan[1:]]
    elif world.has_etcd and random.random() < 0.5:
        plan = [(random.random() * 6, ETCD_FAULTS), *plan[1:]]
    elif world.recovers and not world.trains and random.random() < 0.2:
        early = (0, [*CHECKPOINT_FAULTS, slurm.no_agent_can_start])
        late = (random.random() * random.choice([1, 4]), [slurm.srun_gives_the_step_up])
        plan = [random.choice([early, early, late]), *plan[1:]]
    names = []
    for time, kinds in plan:
        fault = random.choice(kinds)
        names.append(fault.__name__)
        world.after(time, _strike, world, fault)
    return names, max((time for time, _ in plan), default=0) + LONGEST


def _strike(world, fault):
    host = world.random.choice(list(world.hosts.values()))
    world.note_fault(fault.__name__, host)
    fault(world, host)


def _duration(world):
    return world.random.random() * world.random.choice([3, LONGEST])


def _outage(world):
    duration = _duration(world)
    world.longest_outage = max(world.longest_outage, duration)
    return duration


def a_rank_crashes(world, host):
    for rank in host.live_ranks[:1]:
        rank.crash(world.random.choice([1, 7, -signal.SIGKILL]))


def a_crash_during_a_save(world, host):
    for rank in world.all_ranks:
        if rank.running and world.random.random() < 0.5:
            rank.saves_until = world.now + 0.5 * world.timeouts.shutdown
    a_rank_crashes(world, host)


def a_rank_lingers(world, host):
    for rank in [each for each in host.ranks if each.running][:1]:
        rank.hold = world.random.choice([Hold.BLOCKED, Hold.WAKEABLE, Hold.WORKING])


def the_agent_is_killed(world, host):
    host.kill(with_guard=False)


def the_agent_and_guard_are_killed(world, host):
    host.kill(with_guard=True)


def the_store_dies(world, host):
    world.head.store.end()


def the_store_is_stopped(world, host):
    store = world.head.store
    store.set_stopped(True)
    if world.random.random() < 0.5:
        world.after(_duration(world), store.set_stopped, False)


def a_pause(world, host):
    host.pause()
    world.after(_outage(world), host.resume)


def a_partition(world, host):
    up, down = (host.name, "node0"), ("node0", host.name)
    cuts = world.random.choice([{up}, {down}, {up, down}])
    world.cuts |= cuts
    if world.random.random() < 0.7:
        world.after(_outage(world), lambda: world.cuts.difference_update(cuts - world.for_good))
    else:
        world.longest_outage = math.inf


def a_reconnect(world, host):
    if host is not world.head.host:
        world.head.handle(events.HungUp(host.name))


def a_stop_signal(world, host):
    signalled = Signalled(world.random.choice(world.stop_signals), world.random.choice(WAYS))
    for each in world.random.choice([[host], [host, host], world.hosts.values()]):
        world.after(world.moment(), each.signal, signalled)


def a_preemption(world, host):
    if signal.SIGTERM in world.stop_signals:
        host.signal(Signalled(signal.SIGTERM))


def a_bad_gpu(world, host):
    host.is_unfit = True


def a_user_signal(world, host):
    """One signal, by any number of ways."""
    number = world.random.choice([signal.SIGUSR1, signal.SIGUSR1, signal.SIGUSR2])
    hosts = world.random.choice([[host], world.hosts.values()])
    ways = [(each, source) for each in hosts for source in WAYS]
    ways.append((world.head.host, Source.LAUNCHER))
    for each, source in world.random.sample(ways, world.random.randint(1, len(ways))):
        world.after(2 * world.moment(), each.signal, Signalled(number, source))


def a_ctl_stop(world, host):
    _ask(world, host, CtlRequest("", Verb.STOP))


def a_ctl_restart(world, host):
    _ask(world, host, CtlRequest("", Verb.RESTART))


def a_ctl_signal(world, host):
    number = world.random.choice([signal.SIGUSR1, signal.SIGWINCH, signal.SIGINT])
    _ask(world, host, CtlRequest("", Verb.SIGNAL, number))


def _ask(world, host, request):
    """Unlike a status, a request is never sent again."""
    world.after(world.random.random() * world.slowest, world.head.obey_ctl, request)


def a_node_joins(world, host):
    if not world.recovers:
        world.add_host(delay=0)


def a_flaky_node(world, host):
    host.is_flaky = True


def bad_code(world, host):
    world.bad_rank = world.random.randrange(world.least * world.ranks)


def a_drain(world, host):
    """For the batch host, the harder case: it is set DOWN."""
    if host.name == world.head.policy.batch_host:
        world.slurm.set_batch_host_down()
    elif host is not world.head.host:
        world.head.handle(events.NodesUnfit({host.name: "it is draining"}))


def a_lasting_cut(world, host):
    if host is world.head.host:
        return
    world.longest_outage = math.inf
    world.for_good |= {(host.name, "node0"), ("node0", host.name)}
    world.cuts |= world.for_good
    for rank in host.live_ranks:
        rank.is_stranded = True
        if world.recovers:  # or it would be gone long before a spare starts, fenced or not
            rank.outlast_leases()


def a_cut_during_a_stop(world, host):
    for rank in host.live_ranks:
        rank.outlast_leases()
    world.head.host.signal(Signalled(signal.SIGINT))
    world.after(0.5, a_lasting_cut, world, host)


def a_cut_and_a_spare(world, host):
    host = list(world.hosts.values())[-1]
    for rank in host.live_ranks:
        rank.outlast_leases()
    a_lasting_cut(world, host)
    world.after(world.random.random() * 4, a_node_joins, world, host)


def a_hang_up_and_a_cut(world, host):
    a_reconnect(world, host)
    a_lasting_cut(world, host)


LONGEST = 14
WAYS = [Source.DIRECT, Source.GUARD]
FAULTS = [
    *(a_rank_crashes, a_crash_during_a_save, a_rank_lingers, the_store_dies, the_store_is_stopped),
    *(the_agent_is_killed, the_agent_and_guard_are_killed),
    *(a_pause, a_partition, a_partition, a_reconnect),
    *(a_stop_signal, a_preemption, a_user_signal, a_node_joins, a_bad_gpu),
    *(a_ctl_stop, a_ctl_restart, a_ctl_signal),
]
SILENCES = [
    *(a_lasting_cut, a_partition, a_pause),
    *(a_cut_during_a_stop, a_cut_and_a_spare, a_hang_up_and_a_cut),
]
NODE_FAULTS = [a_drain, a_lasting_cut, the_agent_is_killed, the_agent_and_guard_are_killed]
