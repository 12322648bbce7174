"""The limits that `lab.allow_any_time` lifts for real processes, checked on a made-up clock.

The pauses of an outage are in `recovery/test_blame.py`.
"""

import asyncio
import os
import selectors
from types import SimpleNamespace

import pytest

from safelaunch_agent.daemon import announcer, health_checks
from safelaunch_agent.daemon.stop_signals import StopSignals
from safelaunch_agent.diagnosis.failures.printed_errors import find_last_error
from safelaunch_agent.diagnosis.ranks.pythons import Pythons
from safelaunch_agent.model.events import WorkSeen
from safelaunch_agent.model.gpus import Gpu
from safelaunch_agent.model.instructions import SignalRank, TakeStacks
from safelaunch_agent.model.rank_messages import Beat, Hello, Returned, ScriptError
from safelaunch_agent.model.report import JobEvent
from safelaunch_agent.output import relay
from simulated_job import TICK, SimulatedJob


class ImpatientLoop(asyncio.SelectorEventLoop):
    """Its clock jumps to whatever is due next."""

    def __init__(self):
        self._now, selector = 0.0, selectors.DefaultSelector()

        def select(timeout, look=selector.select):
            self._now += timeout or 0
            return look(None if timeout is None else 0)

        selector.select = select
        super().__init__(selector)

    def time(self):
        return self._now


def timed(work):
    loop = ImpatientLoop()
    try:
        return loop.run_until_complete(work()), loop.time()
    finally:
        loop.close()


@pytest.mark.parametrize(("after", "is_cause"), [(1.0, True), (1.1, False)])
def test_a_wrapper_passes_a_helpers_error_on_within_a_second(after, is_cause):
    pythons = Pythons(0)
    pythons.own_pid = 1
    for report in (Hello(), Returned(1, ScriptError("bad"))):
        pythons.hear(2, report, 0)
    pythons.forget(2, 0)
    assert bool(pythons.cause_of(1, after)) == is_cause


@pytest.mark.parametrize(("returncode", "limit"), [(-9, 1), (3, 30)])
def test_a_printed_error_explains_only_an_end_that_follows_soon(returncode, limit):
    stderr = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nKeyError: 7\n'
    assert find_last_error(stderr, limit, returncode).text == "KeyError: 7"
    assert find_last_error(stderr, limit + 0.1, returncode) is None


def test_stacks_that_never_come_hold_a_hangs_end_up_for_two_seconds():
    job = SimulatedJob(size=1, hang=8)
    (node,) = job.nodes
    asked_at = None
    while not node.was_told(SignalRank):
        assert job.now < 30
        node.say(Beat(0))
        node.handle(WorkSeen(0, working=False))
        job.wait(TICK)
        if asked_at is None and any(each.fatal for each in node.was_told(TakeStacks)):
            asked_at = job.now
    assert 2 <= job.now - asked_at <= 2 + TICK


@pytest.mark.parametrize(("answer_after", "gpus", "took"), [(2.9, 1, 2.9), (600, 0, 3)])
def test_a_slow_driver_holds_a_verdict_up_for_three_seconds(monkeypatch, answer_after, gpus, took):
    async def look(self, patience, pids):
        return await asyncio.sleep(answer_after, [Gpu(0)])

    async def fail():
        checks = health_checks.GpuChecks(SimpleNamespace(environment={}, devices=None), dict, print)
        checks.note_failure()
        return len(await checks.conclude())

    monkeypatch.setattr(health_checks.GpuChecks, "_look", look)
    monkeypatch.setattr(health_checks, "GpuWatch", lambda: SimpleNamespace(close=done))
    assert timed(fail) == (gpus, pytest.approx(took))


async def done():
    pass


def test_a_command_that_hangs_holds_the_jobs_end_up_for_ten_seconds():
    spec = SimpleNamespace(slurm_job=None, recovery=None, on_event="exec sleep 600")
    spec.rendezvous, said = SimpleNamespace(run_id="job"), []

    async def end():
        own = announcer.Announcer(spec, StopSignals(), said.append)
        own._commands.add = lambda _: setattr(own._commands, "_last", asyncio.Future())
        own.announce(JobEvent("end", ""))
        own._unsent.clear()
        await own.finish()

    assert timed(end)[1] == pytest.approx(10)
    assert "has waited 10 s" in said[0].text


def test_an_unfinished_line_is_held_for_a_fifth_of_a_second(monkeypatch):
    shown, clock = [], SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(relay, "time", clock)
    screen = SimpleNamespace(is_terminal=False, show=lambda *what: not shown.append(what[-1]))
    own = relay.Relay(screen, b"", [])
    for now, data, expected in [(0, b"name: ", []), (0.19, b"", []), (0.2, b"", [b"name: "])]:
        own._show(data, is_last=False)
        assert shown == expected, now
    os.close(own.inlet)
    own.run()
