"""The barrier, the store's close and hangs at exit, decided by the pure state machines."""

import signal

import pytest

from safelaunch_agent.model.events import HeadGone, LingerSeen, Signalled, Swept
from safelaunch_agent.model.instructions import OrderRank, Release, ShowHolders, SignalRank, Sweep
from safelaunch_agent.model.outlook import Hold, Outlook
from safelaunch_agent.model.rank_messages import (
    Arrived,
    Beat,
    Destroyed,
    Evidence,
    GroupProgress,
    Order,
    Returned,
)
from safelaunch_agent.model.waits import Wait, WaitKind
from simulated_job import SimulatedJob

NEVER = float("inf")


def finish(node, local_rank=0):
    node.say(Returned(0), local_rank)
    node.say(Arrived(1, exiting=True), local_rank)


def dismissals(node):
    return [each.order for each in node.was_told(OrderRank) if each.order is not Order.PROBE]


def test_nobody_is_released_before_all_have_arrived():
    job = SimulatedJob(ranks=2)
    head, other = job.nodes
    for node, local_rank in [(head, 0), (head, 1), (other, 0)]:
        finish(node, local_rank)
    job.wait(59)
    assert not head.was_told(Release) and not other.was_told(Release)
    assert job.notices[0] == "waiting for rank 3 on node1 to end"
    finish(other, 1)
    assert len(head.was_told(Release)) == len(other.was_told(Release)) == 2


def test_ranks_that_have_yet_to_hear_of_their_release_are_not_said_to_be_gone():
    job = SimulatedJob()
    first, last = job.nodes
    finish(first)
    job.wait(9)
    first.running = False
    finish(last)
    last.exit()
    job.wait(2)
    assert job.notices == ["waiting for the ranks on node0 to end"]


def test_a_rank_that_has_exited_keeps_nobody_waiting():
    head, other = SimulatedJob().nodes
    finish(head)
    other.exit()
    assert head.was_told(Release)


@pytest.mark.parametrize("timeout", [0, 60])
def test_the_barrier_is_bounded_but_the_stores_wait_is_not(timeout):
    job = SimulatedJob(barrier=timeout)
    head, other = job.nodes
    finish(head)
    job.wait(timeout)
    assert head.was_told(Release)
    head.exit()
    job.wait(3600)
    assert job.store_open and job.exit_codes == [None, None]
    other.exit()
    assert not job.store_open and job.exit_codes == [0, 0] and not job.running


def test_each_generation_has_a_barrier_of_its_own():
    head, other = SimulatedJob().nodes
    for node in (head, other):
        node.say(Arrived(1, exiting=False))
    head.say(Destroyed())
    head.say(Arrived(2, exiting=False))
    assert len(head.was_told(Release)) == 1


PENDING = Wait(WaitKind.COLLECTIVE, "all_reduce", "group", last_sequence=4)
AT_FOUR = {"group": GroupProgress(4, pending=False, raises_on_close=False)}
# What the peer says in its nth second, and whether it may still use the connections.
PEERS = {
    "polls for a file": (lambda n: [Beat()], False),
    "is in its last collective": (lambda n: [Beat(waiting=True)], True),
    "is shown there by its recorder": (
        lambda n: [Beat(), Evidence(groups=AT_FOUR, waits=(PENDING,))],
        True,
    ),
    "only seems to wait": (lambda n: [Beat(waiting=True), Evidence(groups=AT_FOUR)], False),
    "trains on in a subgroup": (lambda n: [Beat(n + 1, waiting=True)], False),
    "falls silent": (lambda n: [] if n else [Beat()], True),
}


def let_peer_run(job, reports, seconds):
    for second in range(seconds):
        for report in reports(second):
            job.nodes[1].say(report)
        job.wait(1)


@pytest.mark.parametrize("exiting", [False, True], ids=["destroy", "exit"])
@pytest.mark.parametrize(("reports", "lags"), PEERS.values(), ids=PEERS)
def test_a_rank_with_lines_left_is_held_only_for_a_peer_that_lags(reports, lags, exiting):
    job = SimulatedJob()
    job.nodes[0].say(Arrived(1, exiting))
    let_peer_run(job, reports, 3)
    assert bool(job.nodes[0].was_told(Release)) == (not lags and not exiting)
    assert job.notices == []


@pytest.mark.parametrize(("exiting", "seconds"), [(True, 5), (False, 1)], ids=["exit", "destroy"])
def test_the_usual_wait_at_a_barrier_costs_the_other_nodes_no_message(exiting, seconds):
    """In a large job each such round takes the head a second."""

    def changes(arrives):
        job = SimulatedJob()
        job.nodes[1].say(Beat())
        job.nodes[0].say(Arrived(1, exiting) if arrives else Beat())
        let_peer_run(job, lambda n: [Beat()], seconds)
        return job.machine.state.roster.statuses[1].serial

    assert changes(arrives=True) == changes(arrives=False)


def test_a_rank_whose_destroy_would_wait_for_a_collective_stays_where_that_can_be_seen():
    job = SimulatedJob()
    pending = Wait(WaitKind.COLLECTIVE, "all_reduce", "group", "", ((0, 2, 1),), 5, 5)
    job.nodes[0].say(Arrived(1, exiting=False))
    job.nodes[0].say(Evidence(True, 0, AT_FOUR, waits=(pending,)))
    let_peer_run(job, lambda n: [Beat()], 10)
    assert not job.nodes[0].was_told(Release)


@pytest.mark.parametrize("gone", [False, True], ids=["in its destroy", "gone"])
def test_a_rank_that_was_let_go_is_still_known_to_owe_a_later_collective(gone):
    job = SimulatedJob()
    head = job.nodes[0]
    head.say(Arrived(1, exiting=False))
    head.say(Evidence(True, 0, AT_FOUR))
    let_peer_run(job, lambda n: [Beat()], 3)
    assert head.was_told(Release)
    if gone:
        head.say(Destroyed())
        head.exit()
    fifth = Wait(WaitKind.COLLECTIVE, "broadcast", "group", "", ((0, 2, 1),), 5, 5, on_device=True)
    waits = Evidence(group_rank=1, waits=(fifth,), parked=True, in_wait=True, blocked=True)
    let_peer_run(job, lambda n: [Beat(waiting=True), waits], 15)
    assert job.exit_codes == [1, 1] and job.root_cause.startswith("rank 0 on node0")


def test_descendants_are_swept_only_after_the_last_rank_and_before_the_store_closes():
    job = SimulatedJob()
    head, other = job.nodes
    other.sweeps_at_once = False
    other.exit()
    assert not other.was_told(Sweep)
    head.exit()
    job.wait(100)
    assert other.was_told(Sweep) == [Sweep(spare_workers=True)] and job.store_open
    other.handle(Swept())
    assert job.exit_codes == [0, 0]


@pytest.mark.parametrize(
    ("progress", "stuck", "outcome"),
    [
        (GroupProgress(4, pending=False, raises_on_close=True), False, "released"),
        (GroupProgress(5, pending=False, raises_on_close=True), True, "waits"),
        (GroupProgress(4, pending=False, raises_on_close=False), True, "fails"),
        (GroupProgress(4, pending=False, raises_on_close=False), False, "waits"),
        (GroupProgress(4, pending=True, raises_on_close=False), True, "waits"),
        (None, True, "waits"),
    ],
    ids=["gloo", "gloo, met", "nccl", "nccl, peer busy", "nccl, still at it", "no member"],
)
def test_a_peer_wants_collective_five_from_a_finished_rank(progress, stuck, outcome):
    job = SimulatedJob()
    head, other = job.nodes
    finish(other)
    other.say(Evidence(True, 1, {"group": progress} if progress else {}))
    head.say(
        Evidence(
            waits=(Wait(WaitKind.COLLECTIVE, "all_reduce", "group", last_sequence=5),), parked=stuck
        )
    )
    job.wait(1)
    assert bool(other.was_told(Release)) == (outcome != "waits")
    assert job.exit_codes == ([1, 1] if outcome == "fails" else [None, None])


def test_a_released_rank_is_no_failure_unless_a_peer_fails():
    job = SimulatedJob()
    head, other = job.nodes
    finish(other)
    other.say(Evidence(True, 1))
    head.say(Evidence(waits=(Wait(WaitKind.UNKNOWN, "wait()"),)))
    job.wait(2)
    assert other.was_told(Release)
    other.exit()
    head.exit()
    assert job.exit_codes == [0, 0]


def test_a_receive_that_the_finished_rank_has_just_served_releases_nobody():
    job = SimulatedJob()
    head, other = job.nodes
    head.say(Evidence(waits=(Wait(WaitKind.PEER, "recv", peer=1),)))
    finish(other)
    other.say(Evidence(True, 1))
    job.wait(1)
    head.say(Evidence())
    job.wait(5)
    assert not other.was_told(Release)


def linger(job, *holds):
    for node, hold in zip(job.nodes, holds, strict=True):
        node.say(Returned(0))
        node.handle(LingerSeen(0, Outlook(hold)))


@pytest.mark.parametrize(
    ("holds", "limit"), [((Hold.BLOCKED, Hold.BLOCKED), 60), ((Hold.BLOCKED, Hold.WAKEABLE), 600)]
)
def test_the_liveliest_rank_sets_the_limit(holds, limit):
    job = SimulatedJob()
    linger(job, *holds)
    job.wait(limit - 1)
    assert [len(node.was_told(ShowHolders)) for node in job.nodes] == [1, 1]
    assert not any(map(dismissals, job.nodes))
    job.wait(1.5)
    assert [dismissals(node) for node in job.nodes] == [[Order.STOP_WAITING]] * 2


@pytest.mark.parametrize(("hold", "timeout"), [(Hold.WORKING, 60), (Hold.BLOCKED, NEVER)])
def test_work_anywhere_or_no_timeout_means_nobody_is_ended(hold, timeout):
    job = SimulatedJob(exit=timeout)
    linger(job, Hold.BLOCKED, hold)
    job.wait(2000)
    assert not any(map(dismissals, job.nodes))


def test_nobody_is_ended_while_a_script_still_runs():
    job = SimulatedJob()
    job.nodes[0].say(Returned(0))
    job.nodes[0].handle(LingerSeen(0, Outlook(Hold.BLOCKED)))
    job.wait(2000)
    assert not dismissals(job.nodes[0])


def test_dismissal_escalates_and_the_scripts_status_stands():
    job = SimulatedJob(size=1)
    linger(job, Hold.BLOCKED)
    job.wait(70)
    assert dismissals(job.nodes[0]) == [Order.STOP_WAITING, Order.EXIT_NOW]
    assert job.nodes[0].was_told(SignalRank) == [SignalRank(0, signal.SIGKILL)]
    assert job.exit_codes == [0]


def test_a_sleep_that_is_under_way_at_the_limit_runs_out_but_the_next_does_not():
    job = SimulatedJob(exit=4)
    linger(job, Hold.BLOCKED, Hold.WAKEABLE)
    job.wait(30)
    for seconds in (100, 2):
        job.nodes[1].handle(LingerSeen(0, Outlook(Hold.WAKEABLE, asleep_for=100)))
        job.wait(seconds)
        assert not any(map(dismissals, job.nodes))
    job.wait(4)
    assert all(map(dismissals, job.nodes))


@pytest.mark.parametrize(("status", "code"), [(0, 95), (3, 3)])
def test_a_cut_stops_no_other_rank_and_counts_only_if_nothing_has_failed(status, code):
    job = SimulatedJob(exit=1, max_restarts=0 if status else 3)
    head, other = job.nodes
    linger(job, Hold.BLOCKED, Hold.WAKEABLE)
    job.wait(10.5)
    other.exit()
    head.handle(LingerSeen(0, Outlook(Hold.WORKING)))  # in an exit handler
    job.wait(100)
    assert not head.was_told(SignalRank)
    head.say(Returned(status))
    head.exit(status)
    job.wait(3)
    assert job.exit_codes == [code, code]


def test_a_node_that_loses_the_head_after_another_nodes_cut_claims_no_success():
    job = SimulatedJob(exit=1, size=3)
    witness = job.nodes[2]
    witness.sweeps_at_once = False
    linger(job, Hold.BLOCKED, Hold.WAKEABLE, Hold.BLOCKED)
    job.wait(30)
    witness.handle(HeadGone())
    witness.handle(Swept())
    assert job.exit_codes[2] == 95


def test_a_destroy_with_collectives_pending_waits_where_its_peers_can_still_be_seen():
    job = SimulatedJob()
    head, other = job.nodes
    head.say(Arrived(1, exiting=False, pending=Evidence()))
    finish(other)
    job.wait(30)
    assert not head.was_told(Release) and not other.was_told(Release)
    head.say(Evidence(at_barrier=True, groups={"g": GroupProgress(3, False, False)}))
    assert head.was_told(Release) == other.was_told(Release) == [Release(0, in_vain=False)]


@pytest.mark.parametrize("cause", ["failure", "signal", "lost head"])
def test_once_its_peer_is_gone_such_a_destroy_is_told_that_it_would_wait_in_vain(cause):
    job = SimulatedJob()
    head, other = job.nodes
    other.stubborn = {0}
    other.say(Arrived(1, exiting=False, pending=Evidence()))
    if cause == "failure":
        head.exit(1)
    elif cause == "signal":
        head.handle(Signalled(signal.SIGTERM))
    else:
        other.handle(HeadGone())
    job.wait(3)
    assert other.was_told(Release) == [Release(0, in_vain=True)]
