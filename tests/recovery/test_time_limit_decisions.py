"""When the ranks are warned of the allocation's end, and when the job is requeued."""

import signal

import pytest

from safelaunch_agent.model.incidents import Cause, Incident, Verdict, stop_request
from safelaunch_agent.model.job_spec import SlurmJob
from safelaunch_agent.recovery.time_limit import TimeLimit

HEEDED = Verdict(after_warning=True)
LACKS_NODES = Verdict(Incident(Cause.NODE_LOST, "a", "gone"), wants_requeue=True)


def limit(**fields):
    return TimeLimit(SlurmJob("7", "7", **{"warn_before": 120, "max_requeues": 2} | fields))


def warnings(time_limit, end_at, until):
    """The moments of the warnings. `end_at` gives the allocation's end, as SLURM has it then."""
    now, moments = 0.0, []
    while now < until:
        step = time_limit.look(end_at(now) - now)
        moments += [now] if step.warning else []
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
