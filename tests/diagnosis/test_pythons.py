"""Which of a rank's Pythons is heard, and whose error counts."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safelaunch_agent.diagnosis.ranks.pythons import Pythons
from safelaunch_agent.model.events import RankSaid
from safelaunch_agent.model.rank_messages import (
    Arrived,
    Beat,
    Hello,
    Initialised,
    Initialising,
    Returned,
    ScriptError,
)

SHELL, TRAINER, HELPER = 1, 2, 3


@pytest.fixture
def pythons():
    pythons = Pythons(0)
    pythons.own_pid = SHELL
    return pythons


def live(pythons, pid, *reports, ends_at=0):
    for report in (Hello(), *reports):
        pythons.hear(pid, report, ends_at)
    pythons.forget(pid, ends_at)


def fails(status, text):
    return Returned(status, ScriptError(text))


HELPERS_REPORTS = [Hello(), Beat(5, has_torch=True, calls_heartbeat=True), Initialising(), None]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(HELPER, 6), st.sampled_from(HELPERS_REPORTS))))
def test_nothing_that_helpers_do_is_heard_beside_the_one_that_has_joined(steps):
    pythons = Pythons(0)
    pythons.hear(TRAINER, Hello(), 0)
    pythons.hear(TRAINER, Initialised(), 0)
    for pid, report in steps:
        assert (pythons.hear(pid, report, 0) if report else pythons.forget(pid, 0)) == []
    assert pythons.hear(TRAINER, Beat(), 0) == [RankSaid(0, Beat())]


@pytest.mark.parametrize(
    ("joined", "code", "after", "is_cause"),
    [
        (False, 1, 0, True),
        (False, 3, 0, False),
        (False, 1, 9, False),
        (True, 3, 0, True),
        (True, 1, 9, True),
        (True, 3, 9, False),
    ],
)
def test_when_an_error_explains_the_wrappers_end(pythons, joined, code, after, is_cause):
    live(pythons, TRAINER, *[Initialised()] * joined, fails(1, "bad"))
    cause = pythons.cause_of(code, after)
    assert (cause and cause.text) == ("bad" if is_cause else None)
    assert not cause or bool(cause.details) == (code != 1)


def test_the_next_python_shows_that_a_helper_was_forgiven_but_not_a_training(pythons):
    live(pythons, HELPER, fails(1, "probe"))
    live(pythons, HELPER)
    assert pythons.cause_of(1, 0) is None
    live(pythons, TRAINER, Initialised(), fails(1, "training"))
    live(pythons, HELPER, fails(1, "upload"))
    assert pythons.cause_of(1, 0).text == "training"
    live(pythons, TRAINER, Initialised())
    assert pythons.cause_of(1, 0) is None


def test_barriers_are_numbered_across_pythons(pythons):
    live(pythons, TRAINER, Initialised(), Arrived(1, False), Initialised())
    live(pythons, HELPER, Initialised(job_wide=False))
    pythons.hear(TRAINER, Hello(), 0)
    pythons.hear(TRAINER, Initialised(), 0)
    assert pythons.speaker.earlier_groups == 2


@pytest.mark.parametrize("end", [Returned(0), fails(1, "driver")])
def test_a_drivers_end_is_not_lost_behind_its_child(pythons, end):
    pythons.hear(SHELL, Hello(), 0)
    pythons.hear(TRAINER, Hello(nested=True), 0)
    assert pythons.hear(SHELL, end, 0) == [RankSaid(0, end)] * bool(end.error)
    assert pythons.forget(TRAINER, 0)[-1] == RankSaid(0, end)
