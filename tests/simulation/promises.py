"""What must hold in every simulated job.

A node is out of touch once it and the head have heard nothing of each other, in either direction,
for the 5 s after which either may first give the other up. Such a node, and one whose verdict was
lost, may conclude alone. It may then call a job failed that succeeded, but never the reverse.
"""

import signal

from safelaunch_agent.model.incidents import EXIT_PAUSED, STOP_AT_LIMIT, Cause
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.model.outlook import Hold
from safelaunch_agent.model.timeouts import LAST_MOMENT, TIME_TO_SHOW

TIME_TO_END = 100  # after the last fault; it covers every restart
TIME_TO_STOP = TIME_TO_SHOW + LAST_MOMENT + 1  # from the warning: the limit is only seconds later
TIME_TO_PASS_ON = 1.0  # a signal, in a calm network
PLANNED = (Cause.NODE_JOINED, Cause.NODE_LEFT, Cause.RESTART_REQUESTED)
# After these the job may start again for free.
NOT_FAILURES = (*PLANNED, Cause.NODE_LOST)
SIGNAL_FAULTS = ("a_user_signal", "a_ctl_signal", "the_time_limit")


def _reachable(world):
    return [each for each in world.hosts.values() if not each.killed and not each.is_out_of_touch()]


def attempt_starts(world):
    head = world.head
    assert not head.store.is_open, "a second store opens"
    assert not head.host.signalled_in_time, "a job that was stopped starts again"
    scripts = [
        each for each in head.machine.state.history.attempts if each.number not in head.checks
    ]
    causes = [each.root_cause.cause for each in scripts if each.root_cause]
    is_elastic = world.least < world.size or len(world.hosts) > world.size
    free = NOT_FAILURES if is_elastic else [Cause.RESTART_REQUESTED]
    assert sum(each not in free for each in causes) <= world.restarts, "too many restarts"


def store_is_killed(world):
    since = world.head.store.stopped_at
    is_dead = since is not None and world.now - since >= world.timeouts.heartbeat - 1e-6
    assert is_dead, "a store that may still serve is killed"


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


def rank_is_signalled(rank):
    assert not rank.was_signalled, "a rank gets a second stop signal"


def rank_is_notified(rank, number):
    """Of two signals close together, nobody can tell which way belongs to which."""
    assert number in rank.world.signals, "a rank gets a signal that was not for it"
    is_only_one = sum(name in SIGNAL_FAULTS for name, _ in rank.world.faults) == 1
    assert rank.notified[number] == 1 or not is_only_one, "one signal reaches a rank twice"


def rank_is_dismissed(rank):
    assert rank.hold is not Hold.WORKING, "a rank that still works is told to exit"
    assert not (rank.hold and rank.wakes_at), "a sleep is cut short"


def save_may_be_cut(rank):
    if rank.world.only_fault("a_crash_during_a_save"):
        assert rank.world.now >= rank.saves_until, "a save that could have been finished is cut"


def has_time_for_attempt(world):
    head = world.head
    is_late = head.allocation and head.allocation.warned and head.policy.may_requeue
    causes = [each.root_cause for each in head.machine.state.history.attempts[:-1]]
    assert not (is_late and causes and causes[-1]), "an attempt starts just before the time limit"


def time_limit_warns(world):
    allocation = world.head.allocation
    assert not allocation.warned, "the time limit warns twice"
    left = allocation.ends_at - world.now
    assert left <= allocation.job.warn_before + 1, "the time limit warns too early"


def requeue_is_decided(world, verdict):
    head, job = world.head, world.head.allocation.job
    ranks = world.ranks_of(head.machine.state.attempt_number)
    heeding = [rank for rank in ranks if rank.heeds_warning]
    has_paused = verdict.exit_code == EXIT_PAUSED
    was_stopped = has_paused and verdict.root_cause.what.startswith(STOP_AT_LIMIT.what)
    if was_stopped:
        assert head.allocation.warned, "a requeue that is not due"
        if world.only_fault("the_time_limit"):
            assert not verdict.wants_requeue, "a job that has saved nothing is requeued"
        return
    if has_paused:
        _assert_work_is_done(world, "a pause")
        assert heeding and signal.SIGUSR1 in world.signals, "a requeue that is not due"
    elif verdict.root_cause is None and world.only_fault("the_time_limit"):
        assert not any(rank.notified for rank in heeding), "a pause passes for the job's end"
    if verdict.root_cause and not has_paused and head.allocation.warned:
        return  # it has failed, and its restart may be left to the next allocation
    may = has_paused and not head.host.signalled and job.requeues < job.max_requeues
    assert may or not verdict.wants_requeue, "a requeue that is not due"
    assert verdict.wants_requeue or not may, "a requeue is left out"


def _assert_work_is_done(world, who):
    attempts = [(n, each) for host in world.hosts.values() for n, each in host.placements.items()]
    last = max((number for number, _ in attempts), default=None)
    blocks = [block for number, block in attempts if number == last]
    finished = sum(rank.succeeded for _, ranks in blocks for rank in ranks)
    assert blocks and finished == blocks[0][0].world_size, (
        f"{who} reports success for unfinished work"
    )
    lost = any(rank.lost_work and not rank.checking for _, ranks in blocks for rank in ranks)
    assert not lost, f"{who} reports success after work was cut"


def head_concludes(world, verdict):
    if verdict.root_cause is None:
        _assert_work_is_done(world, "the head")
        assert not world.head.host.signalled_in_time, "a stop is ignored"
        return
    if verdict.root_cause.cause is Cause.CUT_SHORT:
        ranks = world.ranks_of(world.head.machine.state.attempt_number)
        assert any(rank.lost_work for rank in ranks), "a cut is reported where nothing could run"
    was_stopped = any(host.signalled for host in world.hosts.values())
    assert was_stopped or verdict.root_cause.cause is not Cause.SIGNAL, "nobody asked for this stop"
    hides_stop = world.head.machine.state.signals.stop and verdict.root_cause.cause in PLANNED
    assert not hides_stop, "a stop is reported as a planned restart"
    assert not world.only_fault("a_ctl_restart"), "a restart that was asked for fails the job"
    assert not world.only_victim("a_node_joins"), "a node's joining fails the job"
    can_be_spared = (
        world.only_victim("a_bad_gpu") and world.least < len(world.hosts) - world.recovers
    )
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
    if world.recovers:
        dropped = verdict.root_cause and verdict.root_cause.host == host.name
    if left or late or cut_off or dropped:
        return
    heads = world.head.verdict
    if world.head.machine.state.trusts(host.name):
        assert verdict == heads, f"{host.name} has another verdict than the head"
    else:
        assert verdict.exit_code == heads.exit_code, (
            f"{host.name} has another verdict than the head"
        )
        assert verdict != heads or not heads.root_cause, "a stranger is told the root cause"


def after_each_step(world):
    assert world.now < world.last_fault + TIME_TO_END, "the job does not end"


def at_the_end(world):
    assert not world.head.running
    if world.only_victim("a_preemption"):
        unsaved = [rank for rank in world.all_ranks if rank.died_asking]
        assert not unsaved, "a rank that asks is ended before stop_requested() is true"
    assert world.head.host.killed or not world.head.store.is_open, "the store is left open"
    for host in world.hosts.values():
        assert not host.running and not host.live_ranks, f"{host.name} is left running"
    if world.head.verdict and world.head.verdict.exit_code == EXIT_PAUSED:
        assert not any(
            host.verdict and not host.verdict.exit_code for host in world.hosts.values()
        ), "a pause exits with 0"
    _assert_requests_were_met(world)


def _assert_requests_were_met(world):
    head, allocation = world.head, world.head.allocation
    if world.only_fault("a_ctl_restart") and head.restarted_by_ctl is not None:
        assert head.machine.state.attempt_number > head.restarted_by_ctl, "a restart is left out"
        assert head.machine.state.restarts == 0, "a restart that was asked for is counted"
    for number, sent in world.signals.items() if world.only_fault(*SIGNAL_FAULTS) else ():
        for rank in world.all_ranks:
            ran = rank.started_at < sent < rank.ran_until - TIME_TO_PASS_ON
            is_for_it = rank.manner in ("saves", "asks") or not world.only_fault("the_time_limit")
            assert rank.notified[number] or not (ran and is_for_it), (
                "a signal does not reach a rank"
            )
    if world.only_fault("the_time_limit") and head.policy.may_requeue:
        latest = world.signals[signal.SIGUSR1] + TIME_TO_STOP
        late = [each for each in world.all_ranks if each.ran_until > latest]
        assert not late, "a job that can be requeued runs into its limit"
    if allocation and not world.faults:  # so it has not warned
        due = allocation.ends_at - allocation.job.warn_before
        ran_until = max((rank.ran_until for rank in world.all_ranks), default=0)
        assert not 0 < due < ran_until - 0.1, "the time limit does not warn"
