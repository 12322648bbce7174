"""What must hold in every simulated job.

A node is out of touch once it and the head have heard nothing of each other, in either direction,
for the 5 s after which either may first give the other up. Such a node, and one whose verdict was
lost, may conclude alone. It may then call a job failed that succeeded, but never the reverse.
"""

from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.job_spec import Check

TIME_TO_END = 100  # after the last fault; it covers every restart


def _reachable(world):
    return [each for each in world.hosts.values() if not each.killed and not each.is_out_of_touch()]


def store_opens(world):
    assert not world.head.store_open, "a second store opens"


def store_closes(world):
    dying = [each for each in world.hosts.values() if each.killed and each.guard_was_heard]
    for host in _reachable(world) + [each for each in dying if not each.is_out_of_touch()]:
        assert not host.live_ranks, f"the store closes under a rank of {host.name}"
        assert host.killed or not host.has_descendants, (
            f"the store closes before {host.name} is clear"
        )


def ranks_start(host, placement):
    assert not host.live_ranks and not host.has_descendants, f"two attempts overlap on {host.name}"
    if host.world.check is Check.FIRST and not placement.checking:
        checks = [ranks for earlier, ranks in host.placements.values() if earlier.checking]
        passed = any(not ranks[0].fails_check for ranks in checks)
        assert passed, f"{host.name} runs the script unchecked"


def _assert_work_is_done(world, who):
    attempts = [(n, each) for host in world.hosts.values() for n, each in host.placements.items()]
    last = max((number for number, _ in attempts), default=None)
    blocks = [block for number, block in attempts if number == last]
    finished = sum(rank.succeeded for _, ranks in blocks for rank in ranks)
    assert blocks and finished == blocks[0][0].world_size, (
        f"{who} reports success for unfinished work"
    )


def head_concludes(world, verdict):
    if verdict.root_cause is None:
        _assert_work_is_done(world, "the head")
        return
    assert not world.only_victim("a_node_joins"), "a node's joining fails the job"
    can_be_spared = world.only_victim("a_bad_gpu") and world.least < len(world.hosts)
    assert not can_be_spared, "a node that the job can do without fails it"


def node_concludes(host, verdict):
    world = host.world
    assert not host.live_ranks and not host.has_descendants, f"{host.name} leaves something behind"
    if verdict.root_cause is None:
        _assert_work_is_done(world, host.name)
    # One that is told to leave an elastic job, or comes after the end, has a verdict of its own.
    left = host.signalled and verdict.root_cause and verdict.root_cause.cause is Cause.SIGNAL
    late = not host.placements and world.head.exited
    cut_off = host.is_out_of_touch() or host.missed_verdict or world.head.host.killed
    dropped = any(rank.fails_check for rank in host.ranks)
    if not (left or late or cut_off or dropped):
        assert verdict == world.head.verdict, f"{host.name} has another verdict than the head"


def after_each_step(world):
    assert world.now < world.last_fault + TIME_TO_END, "the job does not end"


def at_the_end(world):
    assert not world.head.running
    if world.only_victim("a_preemption"):
        blocks = (block for host in world.hosts.values() for block in host.placements.values())
        unsaved = [rank for _, ranks in blocks for rank in ranks if rank.died_asking]
        assert not unsaved, "a rank that asks is ended before stop_requested() is true"
    assert world.head.host.killed or not world.head.store_open, "the store is left open"
    for host in world.hosts.values():
        assert not host.running and not host.live_ranks, f"{host.name} is left running"
