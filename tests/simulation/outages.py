"""Faults from outside a job under --recover, and what must hold beside them."""

import signal
from dataclasses import replace

from safelaunch_agent.model.ctl_messages import CtlRequest, Verb
from safelaunch_agent.model.events import LimitNear, Signalled
from safelaunch_agent.model.job_history import AttemptEnded, NodesJudged, bad_nodes

PATIENCE = 900.0
TIME_TO_OBEY = 1.0
TIME_TO_REQUEUE = 18.0  # a lease and a little


def _let_ranks_fail(world, fails, lasting):
    """With the restarts that --recover has by default."""
    state = world.head.machine.state
    world.fails_from_outside, world.restarts = fails, 100
    policy = replace(state.terms.policy, max_restarts=world.restarts)
    state.terms = replace(state.terms, policy=policy)
    world.last_fault += lasting


def _who(world):
    """All ranks, or only the one that talks to the server."""
    one = world.random.randrange(world.least * world.ranks)
    return world.random.choice([lambda rank: True, lambda rank: rank.number == one])


def an_outage(world, host):
    who, end = _who(world), world.random.choice([10, 30, 60])
    _let_ranks_fail(world, lambda rank: who(rank) and world.now < end, 3 * end)


def a_lasting_outage(world, host):
    """It is long to simulate, so most are cut short in a pause."""
    _let_ranks_fail(world, _who(world), 2 * PATIENCE)
    if world.random.random() < 0.9:
        world.after(world.random.random() * 40, _end_a_pause, world)


def _end_a_pause(world):
    head, state = world.head, world.head.machine.state
    if not head.machine.is_paused:
        if head.running:
            world.after(1, _end_a_pause, world)
        return
    world.note_fault("an_end_to_the_pause", head.host)
    world.fails_from_outside = lambda rank: False
    way = world.random.choice(
        [
            LimitNear(60.0),
            Signalled(signal.SIGUSR2),
            Signalled(signal.SIGINT),
            CtlRequest("", Verb.RESTART),
            CtlRequest("", Verb.STOP),
        ]
    )
    ways = {CtlRequest: head.obey_ctl, Signalled: head.host.signal, LimitNear: head.handle}
    ways[type(way)](way)
    if is_warning := isinstance(way, LimitNear):
        world.note_signal(signal.SIGUSR1)
    must_requeue = is_warning and not state.terms.policy.no_requeue

    def check(attempt):
        if len(world.faults) == 2 and world.is_calm:
            assert head.verdict or state.attempt_number > attempt, "a pause goes on"
            requeues = bool(head.verdict and head.verdict.wants_requeue)
            assert requeues == must_requeue, "a pause and the time limit's warning do not agree"

    if must_requeue or not is_warning:
        world.after(TIME_TO_OBEY, check, state.attempt_number)


def flaky_storage(world, host):
    """Each attempt gets further, until a save fails: always rank 0's, or any rank's."""
    failures, is_any = world.random.randint(3, 9), world.random.random() < 0.5
    unlucky = [is_any * world.random.randrange(world.least * world.ranks) for _ in range(failures)]

    def fails(rank):
        is_due = rank.attempt < failures and rank.number == unlucky[rank.attempt]
        if is_due:
            world.checkpoints.save()
        return is_due

    _let_ranks_fail(world, fails, 30 * failures)


def a_stale_mount(world, host):
    if world.size + world.spares > 1:  # else it is an outage like any other
        _let_ranks_fail(world, lambda rank: rank.host is host, 2 * PATIENCE)


def the_batch_host_is_cut_off(world, host):
    """Perhaps in the middle of the join. node1's agent runs beside the head."""

    def cut():
        others = world.hosts.keys() - {"node0", "node1"}
        world.for_good |= {way for each in others for way in [(each, "node0"), ("node0", each)]}
        world.cuts |= world.for_good
        world.slurm.is_out_of_reach = True
        for rank in world.hosts["node1"].live_ranks:
            rank.outlast_leases()
        survivors = [each for each in world.hosts.values() if each.name in others]
        has_joined = any(each.name in world.head.machine.state.roster.members for each in survivors)
        world.after(TIME_TO_REQUEUE, _the_next_allocation_starts, world, has_joined)

    world.last_fault += 2 * TIME_TO_REQUEUE
    world.after(world.random.random() * world.random.choice([2, 4]), cut)


def _the_next_allocation_starts(world, has_survivor):
    may_requeue = has_survivor and not world.head.policy.no_requeue
    if world.only_fault("the_batch_host_is_cut_off") and may_requeue:
        assert not world.hosts["node1"].runs_script, "a rank runs beside the next allocation"
    world.slurm.is_out_of_reach = False


OUTAGES = [an_outage, a_lasting_outage, flaky_storage, a_stale_mount]
OUTAGES += [the_batch_host_is_cut_off] * 2


def at_the_end(world):
    history, cause = world.head.history, world.head.verdict.root_cause
    ends = [each for each in history if isinstance(each, AttemptEnded)]
    ever_blamed = {n for each in history if isinstance(each, NodesJudged) for n in each.bad_nodes}
    if world.only_fault("an_outage", "a_lasting_outage", "flaky_storage"):
        assert not ever_blamed, "an error from outside is blamed on a node"
        assert not any("the code" in each.cure for each in ends), "it is blamed on the code"
    if world.only_fault("an_outage", "flaky_storage"):
        assert cause is None, "an error from outside that passes ends the job"
    if world.only_fault("a_lasting_outage"):
        assert PATIENCE < world.head.concluded_at < 1.5 * PATIENCE, "an outage gets the wrong time"
        assert len(ends) < 20, "the pauses do not grow"
    if victim := world.only_victim("a_stale_mount"):
        assert ever_blamed <= {victim.name}, "a good node is blamed"
        assert cause is None or victim.name in bad_nodes(history), "a stale mount goes unnamed"
    # Of two nodes, either may be the one that is cut off. The survivor then clears itself.
    if world.only_fault("the_batch_host_is_cut_off") and world.size + world.spares > 2:
        assert ever_blamed <= {"node1"}, "a node is blamed for the batch host's cut"
