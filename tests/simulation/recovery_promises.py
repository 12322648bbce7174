"""What must hold under --recover, beside all the other promises."""

from safelaunch_agent.model.job_history import AttemptBegan, AttemptEnded, bad_nodes
from simulation import outages

NODE_FAULTS = (
    *("a_drain", "a_lasting_cut", "the_agent_is_killed", "the_agent_and_guard_are_killed"),
    "a_flaky_node",
)
PASSING_FAULTS = ("a_rank_crashes", "a_crash_during_a_save", "the_store_dies", "a_reconnect")


def must_requeue(world):
    return world.slurm.took_batch_host and not world.head.policy.no_requeue


def attempt_starts(world):
    head, state = world.head, world.head.machine.state
    assert not head.host.signalled_in_time, "a job that was stopped starts again"
    assert state.restarts <= world.restarts, "too many restarts"
    assert not must_requeue(world), "a job goes on without its batch host"
    now = {each.node.name: each.placement.node_rank for each in state.roster.placed}
    assert head.host.name not in now, "the head is given ranks"
    assert not now.keys() & bad_nodes(head.history).keys(), "a bad node is given ranks"
    assert sorted(now.values()) == list(range(len(now))), "the node ranks have gaps"
    before, head.places = head.places, now
    for member in state.roster.placed:  # one that has become a spare may fill any gap
        if member.relieved_after == state.attempt_number - 1:
            before.pop(member.node.name, None)
    moved = [name for name, place in before.items() if now.get(name, place) != place < len(now)]
    cures = [each.cure for each in head.history if isinstance(each, AttemptEnded)]
    assert not moved or cures[-1].startswith("exchanging"), "a node that stays loses its ranks"


def at_the_end(world):
    head = world.head
    if not world.is_calm or head.verdict is None:
        return
    outages.at_the_end(world)
    verdict, bad = head.verdict, bad_nodes(head.history)
    attempts = sum(isinstance(each, AttemptBegan) and not each.checking for each in head.history)
    failed_check = any(rank.fails_check for rank in world.all_ranks)  # one is enough
    if not world.faults or (world.only_fault(*PASSING_FAULTS) and not failed_check):
        assert verdict.root_cause is None, "a passing fault ends the job"
        assert not bad, "a passing fault is blamed on a node"
    if world.only_fault("bad_code"):
        assert verdict.root_cause and not verdict.wants_requeue, "a crash loop goes on"
        assert attempts == 3, "a crash loop takes other than three attempts"
        assert not bad, "bad code is blamed on a node"
    victim = next(filter(None, map(world.only_victim, NODE_FAULTS)), None)
    if victim:
        assert bad.keys() <= {victim.name}, "a good node is blamed"
        has_enough = world.size + world.spares > world.least
        # With no second node, nothing can tell a bad one from bad code.
        is_untestable = victim.is_flaky and world.size + world.spares == 1
        if must_requeue(world):
            assert verdict.wants_requeue or not verdict.root_cause, "a lost batch host ends the job"
        elif has_enough:
            assert verdict.root_cause is None, "a node that the job can do without ends it"
        elif verdict.root_cause and not is_untestable:
            assert victim.name in bad, "a bad node goes unnamed"
            may_requeue = not head.machine.state.terms.policy.no_requeue
            assert verdict.wants_requeue == may_requeue, "a job without a spare is not requeued"
