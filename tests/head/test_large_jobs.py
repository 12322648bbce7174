"""The rarer beats of a large job. Here each node counts for 4,096."""

import math
import random
import signal

import msgspec
import pytest

from safelaunch_agent.model import history, pace
from safelaunch_agent.model.events import Fault, ReportWritten, Signalled, WorkSeen
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.messages import Directive, NodeInfo, NodeStatus
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.phases import Phase, Stage
from safelaunch_agent.model.rank_messages import Beat, Evidence, GroupProgress
from safelaunch_agent.model.rank_snapshot import Activity, RankSnapshot
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.model.waits import Wait, WaitKind
from safelaunch_agent.node.head_contact import shorten
from simulated_job import TICK, SimulatedJob
from snapshots import call


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(pace, "STEP", 1)
    monkeypatch.setattr(pace, "BEATS_PER_SECOND", 0.5)


def train(job, seconds, step_at, late=None):
    """All ranks wait in a collective for the `late` one."""
    for _ in range(round(seconds / TICK)):
        step = step_at(job.now)
        for rank, node in enumerate(job.nodes):
            waits = late not in (None, rank)
            wait = Wait(WaitKind.COLLECTIVE, "all_reduce", "0", "", ((0, 4, 1),), step + 1)
            groups = {"0": GroupProgress(step + waits, waits, True)}
            node.say(Beat(step, waits, initialised=True))
            node.say(Evidence(False, rank, groups, (wait,) * waits, in_wait=waits))
            node.handle(WorkSeen(0, working=not waits))
        job.wait(TICK)


def test_four_beats_fit_into_every_limit_at_any_size():
    draw = random.Random(0)
    for _ in range(2000):
        heartbeat, hang = (draw.choice([2, 10, 30, 60, 600, math.inf]) for _ in range(2))
        timeouts = Timeouts(heartbeat=heartbeat, hang=hang)
        own = pace.Pace(timeouts).grown_to(int(2 ** draw.uniform(0, 17)))
        assert 4 * own.interval <= min(heartbeat, hang)
        assert 2 * own.interval < own.silence_limit(impatient=True) <= heartbeat
        assert own.grown_to(1) == own


def test_steps_cause_no_more_statuses_than_the_beats(large):
    job = SimulatedJob(size=4, hang=100)
    before = job.nodes[1].statuses_sent
    train(job, 80, step_at=lambda now: int(now / 5))
    assert 9 <= job.nodes[1].statuses_sent - before <= 12


@pytest.mark.parametrize("least", [4, 1], ids=["fixed", "elastic"])
def test_no_node_is_lost_while_the_ranks_save_after_a_signal(large, least):
    job = SimulatedJob(size=least, most=4, present=4)
    job.wait(3)
    for node in job.nodes:
        node.stubborn = {0}
        node.handle(Signalled(signal.SIGTERM))
    job.wait(28)
    assert len(job.machine.state.roster.members) == 4
    for node in job.nodes:
        node.exit(0)
    job.wait(1)
    assert job.exit_codes == [143] * 4
    assert not any(node.machine.has_lost_head for node in job.nodes)


def test_a_silent_node_is_still_lost_in_time(large):
    job = SimulatedJob(size=4)
    job.nodes[3].running = False
    job.wait(64)
    assert job.nodes[0].verdict.root_cause.cause is Cause.NODE_LOST


def test_a_hang_is_named_soon_after_its_limit(large):
    job = SimulatedJob(size=4, hang=40)
    train(job, 39.5, step_at=lambda _: 1, late=2)
    assert not any(each.startswith("ending") for each in job.notices)
    train(job, 3.5, step_at=lambda _: 1, late=2)
    assert job.notices[-1].startswith("ending the job, once the stacks are in: rank 2 on node2")
    job.wait(15)
    assert job.root_cause.startswith("rank 2 on node2: never arrived")


@pytest.mark.parametrize("stall", [38.5, 39, 39.25, 39.5, 39.75])
def test_a_job_that_gets_on_just_in_time_is_not_ended_on_old_news(large, stall):
    job = SimulatedJob(size=4, hang=40)
    train(job, stall, step_at=lambda _: 1, late=2)
    train(job, 20, step_at=int)
    assert all(node.alive for node in job.nodes)


def test_the_head_beats_on_while_the_report_is_written():
    job = SimulatedJob(writes_report=True)
    for node in job.nodes:
        node.exit(0)
    job.wait(2 * job.timeouts.heartbeat)
    assert job.exit_codes == [None, None]
    job.handle(ReportWritten())
    assert job.exit_codes == [0, 0]


def test_the_verdict_that_every_node_gets_does_not_grow_with_the_suspects():
    job = SimulatedJob()
    cause = Incident(Cause.HANG, "node0 and others", "made no progress").blaming(range(0, 2**17, 2))
    job.handle(Fault(cause))
    job.wait(10)
    heads, others = job.verdict, job.nodes[1].verdict
    assert heads.root_cause.suspects == cause.suspects
    assert others.describe() == heads.describe()
    assert len(msgspec.msgpack.encode(others)) < 2000


def test_the_history_forgets_the_ranks_of_all_but_the_first_and_the_latest_attempts(monkeypatch):
    monkeypatch.setattr(history, "MOST_RANKS", 8)
    past, status = history.History(), NodeStatus(NodeInfo("id", "job", "host", 1, 1, 4))
    for attempt in range(6):
        past.begin(attempt)
        past.close(None, [NodeSnapshot("host", range(4), status, 0)])
    assert [each.number for each in past.attempts if each.ends] == [0, 3, 4, 5]


WAITING = RankSnapshot(0, Activity.IDLE, waits=(call(),))


@pytest.mark.parametrize(
    ("phase", "stage", "stopping", "is_sent"),
    [
        (Phase.RUNNING, Stage.RUNNING, False, True),
        (Phase.STOPPING, Stage.RUNNING, True, False),
        (Phase.STOPPING, Stage.CLEAR, True, True),
    ],
)
def test_a_wait_is_sent_for_the_review_and_the_post_mortem_but_not_between(
    phase, stage, stopping, is_sent
):
    node = NodeInfo("id", "job", "host", 1, 1, 1)
    status = NodeStatus(node, stage=stage, still_ranks=(WAITING,))
    for nodes, expected in ((4096, is_sent), (0, True)):
        short = shorten(status, Directive(phase), pace.Pace(Timeouts(), nodes), stopping, 1)
        assert bool(short.still_ranks) == expected


def test_the_post_mortem_of_a_large_job_knows_who_waited(large):
    job = SimulatedJob(size=4)
    train(job, 20, step_at=lambda _: 1, late=2)
    job.nodes[1].exit(-signal.SIGABRT)
    job.wait(30)
    waits = [
        bool(each.status.still_ranks[0].waits) for each in job.machine.state.attempt.snapshots()
    ]
    assert waits == [True, True, False, True]
