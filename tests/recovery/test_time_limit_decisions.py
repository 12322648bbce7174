"""When the ranks are warned of the allocation's end, and when the job is requeued."""

import math
import signal

import pytest

from safelaunch_agent.model.checkpoints import CheckpointsSeen, Torn
from safelaunch_agent.model.events import LimitNear, RankWarned
from safelaunch_agent.model.incidents import STOP_AT_LIMIT, Cause, Incident, Verdict, stop_request
from safelaunch_agent.model.instructions import SignalRank, WarnRank
from safelaunch_agent.model.job_spec import SlurmJob
from safelaunch_agent.model.rank_messages import AsksForStop, CallsMade, Returned, Warned
from safelaunch_agent.recovery.time_limit import TimeLimit
from simulated_job import TICK, SimulatedJob

HEEDED = Verdict(after_warning=True)
LACKS_NODES = Verdict(Incident(Cause.NODE_LOST, "a", "gone"), wants_requeue=True)


def limit(**fields):
    return TimeLimit(SlurmJob("7", "7", **{"warn_before": 120, "max_requeues": 2} | fields))


def warnings(time_limit, end_at, until):
    """The moments of the warnings. `end_at` gives the allocation's end, as SLURM has it then."""
    now, moments = 0.0, []
    while now < until:
        step = time_limit.look(end_at(now) - now)
        moments += [now] if step.news and step.notice else []
        now += step.next_look
    return moments


def test_the_warning_comes_once_and_on_time():
    assert warnings(limit(), lambda _: 1000, until=1000) == [880]


def test_a_limit_that_grows_brings_a_second_warning():
    assert warnings(limit(), lambda now: 1000 if now < 900 else 2000, until=2000) == [880, 1880]


def test_a_script_that_starts_late_gets_time_to_set_its_handler():
    assert warnings(limit(), lambda _: 100, until=100) == [20]


@pytest.mark.parametrize(
    ("fields", "verdict", "stopped", "since_signal", "exit_code", "is_requeued", "last_words"),
    [
        ({}, HEEDED, False, 60, 96, True, "perhaps with work left"),
        ({}, HEEDED, True, 60, 96, False, "is not requeued, since the job was told to stop"),
        ({"requeues": 2}, HEEDED, False, 60, 96, False, "not requeued, since --max-requeues is 2"),
        ({}, HEEDED, False, 3600, 0, False, "succeeded"),
        ({}, Verdict(), False, 60, 0, False, "succeeded"),
        ({"max_requeues": None}, HEEDED, False, 60, 0, False, "succeeded"),
        ({}, LACKS_NODES, False, 60, 1, True, "a: gone"),
        ({}, LACKS_NODES, True, 60, 1, False, "not requeued, since the job was told to stop"),
    ],
)
def test_requeueing(fields, verdict, stopped, since_signal, exit_code, is_requeued, last_words):
    time_limit = limit(**fields)
    time_limit.note_signals({signal.SIGUSR1: 1}, 0)
    final = time_limit.after_job(verdict, stopped, since_signal)
    assert (final.exit_code, final.wants_requeue) == (exit_code, is_requeued)
    assert final.describe().endswith(last_words)


STOPPED = Verdict(stop_request("a", signal.SIGTERM, by_ctl=False))


@pytest.mark.parametrize(
    ("fields", "release", "verdict", "is_requeued"),
    [
        ({}, (23, 11), STOPPED, True),
        ({}, (24, 5), STOPPED, False),
        ({"max_requeues": None}, (23, 11), STOPPED, False),
        ({}, (23, 11), Verdict(), False),
    ],
    ids=["stopped", "SLURM does it", "without --requeue", "finished"],
)
def test_a_preempted_job_is_requeued(fields, release, verdict, is_requeued):
    time_limit = limit(**fields)
    time_limit.note_preemption(release)
    assert time_limit.after_job(verdict, True, 0).wants_requeue is is_requeued


@pytest.mark.parametrize(
    ("is_given", "has_saved", "is_requeued"),
    [(False, True, True), (False, False, False), (True, True, False)],
)
def test_by_default_a_job_that_saves_is_requeued_without_end(is_given, has_saved, is_requeued):
    time_limit = limit(requeues=50, counts_every_requeue=is_given)
    verdict = Verdict(STOP_AT_LIMIT, wants_requeue=True, has_saved=has_saved)
    assert time_limit.after_job(verdict, False, 0).wants_requeue is is_requeued


def warned_job(has_saved=True, **options):
    policy = {"settles_requeue": True, "warn_before": 120, "keeps_history": True}
    job = SimulatedJob(policy=policy | options.pop("policy", {}), **options)
    job.checkpoints = CheckpointsSeen(has_saved, has_saved, 1.0)
    job.handle(LimitNear(120))
    return job


def wanted_by(job):
    job.wait(1)
    return job.machine.state.conclusion.verdict


@pytest.mark.parametrize(("has_handler", "seconds_left"), [(False, 45), (True, 10)])
def test_a_job_runs_on_for_as_long_as_is_safe(has_handler, seconds_left):
    job = warned_job()
    node = job.nodes[1]
    if has_handler:
        node.handle(RankWarned(0, node.was_told(WarnRank)[0].warning))
    job.wait(120 - seconds_left - TICK)
    assert not node.was_told(SignalRank)
    job.wait(TICK)
    assert node.was_told(SignalRank)
    assert wanted_by(job) == Verdict(STOP_AT_LIMIT, False, True, has_saved=True)


def test_our_own_handler_does_not_pass_for_the_scripts():
    job = warned_job()
    job.nodes[1].handle(RankWarned(0, job.nodes[1].was_told(WarnRank)[0].warning))
    job.nodes[1].say(Warned())
    job.wait(75)
    assert job.nodes[1].was_told(SignalRank)


def test_a_checkpoint_dir_with_nothing_in_it_is_named():
    job = warned_job(policy={"checkpoint_dir": "/otu"})
    job.checkpoints = CheckpointsSeen()
    job.wait(75)
    assert "--checkpoint-dir /otu holds no checkpoint" in wanted_by(job).describe()


def test_a_save_that_the_limit_has_cut_off_is_in_the_log():
    job = warned_job()
    job.checkpoints = CheckpointsSeen(2, 1, 1.0, (Torn("/out/step-3", 2, 0.0, ("model.pt",)),))
    job.wait(75)
    assert wanted_by(job).wants_requeue
    assert any("a save was cut off, and has left /out/step-3" in each for each in job.notices)


def test_a_job_that_has_saved_nothing_is_not_requeued():
    job = warned_job(has_saved=False)
    job.wait(75)
    verdict = wanted_by(job)
    assert (verdict.exit_code, verdict.wants_requeue) == (96, False)
    assert "no progress in this whole allocation" in verdict.describe()
    assert "--checkpoint-dir" in verdict.describe()


@pytest.mark.parametrize(
    "why", ["no --requeue", "the limit has grown", "all scripts have returned"]
)
def test_a_job_is_left_alone_if(why):
    job = warned_job(policy={"settles_requeue": why != "no --requeue"})
    if "grown" in why:
        job.handle(LimitNear(math.inf))
    for node in job.nodes if "returned" in why else ():
        node.say(Returned(0))
    job.wait(119)
    assert not job.nodes[1].was_told(SignalRank)


def test_a_failure_after_the_warning_is_left_to_the_next_allocation():
    job = warned_job(max_restarts=3)
    job.nodes[1].exit(1)
    assert wanted_by(job).wants_requeue and len(job.nodes[0].placements) == 1


def test_a_warning_reaches_the_next_attempt_of_a_job_that_cannot_be_requeued():
    job = warned_job(max_restarts=3, policy={"settles_requeue": False})
    node = job.nodes[0]
    node.handle(RankWarned(0, node.was_told(WarnRank)[0].warning))
    node.done.clear()
    job.wait(5)
    assert not node.was_told(WarnRank)
    job.nodes[1].exit(1)
    assert len(node.placements) == 2 and node.was_told(WarnRank)


def test_a_script_that_ends_after_the_limit_has_grown_has_paused_all_the_same():
    time_limit = limit()
    assert warnings(time_limit, lambda now: 1000 if now < 900 else 9000, until=2000) == [880]
    assert time_limit.after_job(HEEDED, False, 2000).wants_requeue


def test_a_rank_that_asks_but_is_busy_is_killed_in_time_for_the_requeue():
    job = warned_job()
    job.nodes[1].say(AsksForStop())
    job.wait(115 - TICK)
    assert job.nodes[1].alive
    assert wanted_by(job).wants_requeue


def test_a_disk_that_is_too_slow_does_not_end_the_job():
    job = warned_job()
    job.checkpoints = CheckpointsSeen(is_partial=True)
    job.wait(75)
    assert (wanted_by(job).wants_requeue, wanted_by(job).has_saved) == (True, False)


@pytest.mark.parametrize("calls", [0, 7])
def test_a_save_before_the_first_step_earns_no_free_requeue(calls):
    job = warned_job(size=1)
    (node,) = job.nodes
    for report in (AsksForStop(), CallsMade(calls), Returned(0)):
        node.say(report)
    node.exit(0)
    assert wanted_by(job).has_saved == bool(calls)


def test_a_command_between_attempts_does_not_cost_the_requeue():
    policy = {"settles_requeue": True, "warn_before": 120, "prepares_restarts": True}
    job = SimulatedJob(max_restarts=1, policy=policy)
    job.nodes[1].exit(1)
    job.handle(LimitNear(120))
    job.wait(70)
    assert not job.machine.state.conclusion
    job.wait(5)
    assert wanted_by(job).wants_requeue


def test_a_job_with_no_requeue_left_may_run_to_its_limit():
    job = warned_job(policy={"no_requeue": "--max-requeues is 0"})
    job.wait(130)
    assert not job.nodes[1].was_told(SignalRank)
