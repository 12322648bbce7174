"""Bad node or bad code, and the cure for each."""

import random

import pytest
from msgspec.structs import replace

from safelaunch_agent.model.job_history import AttemptEnded, Failure, Sign
from safelaunch_agent.recovery.blame import Blame, is_on_trial, judge
from safelaunch_agent.recovery.cures import Cure, Means, choose, pause_after
from safelaunch_agent.recovery.progress import Progress

SIGNS = {
    "!": Sign.HARDWARE,
    "?": Sign.FAILED_CHECK,
    "%": Sign.SCRIPT_BLAMES_NODE,
    "#": Sign.SCRIPT_SAYS_STOP,
    "~": Sign.OUTSIDE,
}


def failures(story, size, elapsed=1):
    """`+xA1` is: after progress, the error x on node A alone, which had node rank 1.

    `xA0B1` strikes two nodes, and `x` none. A last character is in `SIGNS`.
    """
    for word in story.split():
        error, *places = word.strip("+!?%#~")
        nodes = {name: int(place) for name, place in zip(places[::2], places[1::2], strict=True)}
        yield Failure(error, nodes, size, word[0] == "+", SIGNS.get(word[-1], Sign.NONE), elapsed)


@pytest.mark.parametrize(
    ("story", "size", "blame", "nodes"),
    [
        ("xA1", 4, Blame.NOBODY, ""),
        ("xA1 xA1", 4, Blame.SUSPECT, "A"),
        ("xA1 yA1", 4, Blame.SUSPECT, "A"),
        ("xA1 xA1 xE1", 4, Blame.CODE, "AE"),
        ("xA1 xA1 xA0", 4, Blame.NODE, "A"),
        ("xA1 yA1 zA0", 4, Blame.NODE, "A"),
        ("xA0 xA0 xA0", 1, Blame.CODE, "A"),
        ("xA0B1 xA0B1", 2, Blame.NOBODY, ""),
        ("xA0B1 xA0 xB1", 2, Blame.CODE, "AB"),
        ("x x x", 4, Blame.CODE, ""),
        ("kA0 kB1 kC2", 4, Blame.CODE, "ABC"),
        ("xA0 yB1 xC2 yA0", 4, Blame.NOBODY, ""),
        ("xA0 yB1 xC2 yA0 xB1", 4, Blame.CODE, "ABC"),
        # With progress between:
        ("xA0B1 +xA0B1 +xA0B1 +xA0B1 +xA0B1", 2, Blame.NOBODY, ""),
        ("xA0B1 xA0B1 +xA0B1 xA0B1", 2, Blame.NOBODY, ""),
        ("+xA0B1 xA0B1 xA0B1", 2, Blame.CODE, "AB"),
        ("xA1 +xA1", 4, Blame.SUSPECT, "A"),
        ("xA1 +yA1 +xA1", 4, Blame.SUSPECT, "A"),
        ("xA1 +xA1 +xE1", 4, Blame.NOBODY, ""),
        ("xA1 +xA1 +xA0 +xA1 +xA0", 4, Blame.SUSPECT, "A"),
        ("xA1 +xA1 xA0 xA1", 4, Blame.NODE, "A"),
        ("xA1 +yB2 +xA1 +zC3 +xA1", 4, Blame.NOBODY, ""),
        # With a sign:
        ("xA1!", 4, Blame.NODE, "A"),
        ("xA1! xB1! xC1!", 4, Blame.NODE, "C"),
        ("xA0B1C2!", 4, Blame.NOBODY, ""),
        ("xA1#", 4, Blame.CODE, ""),
        ("xA1%", 4, Blame.NODE, "A"),
        ("xA0B1C2%", 4, Blame.NOBODY, ""),
        ("xA1% +xE1%", 4, Blame.NODE, "E"),
        ("xA1% xE1%", 4, Blame.NODE, "E"),
        ("xA1% xE1% xF1%", 4, Blame.CODE, "AEF"),
        ("xA1B2?", 4, Blame.NODE, "AB"),
        ("xA0B1?", 2, Blame.CODE, ""),
        # From outside:
        ("xA0B1~ xA0B1~ xA0B1~ x~ x~ x~", 2, Blame.NOBODY, ""),
        ("xA1~ xA1~", 4, Blame.SUSPECT, "A"),
        ("xA1~ xA1~ xA0~", 4, Blame.SUSPECT, "A"),
        ("xA1~ xA1~ xA0~ xA0~ xA0~ xA0~", 4, Blame.SUSPECT, "A"),
        ("xA0~ xA0~ xA0~ xA0~ xA0~ xA0~", 1, Blame.SUSPECT, "A"),
        ("xA1~ +xA1~ +xA1~ +xA0~ +xA0~ +xA0~", 4, Blame.SUSPECT, "A"),
        ("xA1~ xA1~ xA0~ xA0~ yA0", 4, Blame.NOBODY, ""),
        ("yA0B1 x~ yA0B1 x~ yA0B1", 2, Blame.CODE, "AB"),
        ("yA0B1 yA0B1 +x~ yA0B1", 2, Blame.NOBODY, ""),
    ],
)
def test_whose_fault_it_is(story, size, blame, nodes):
    finding = judge(list(failures(story, size)))
    assert (finding.blame, "".join(finding.nodes)) == (blame, nodes)


@pytest.mark.parametrize(
    ("story", "size", "fit_nodes", "restarts_left", "can_requeue", "cure"),
    [
        ("xA1", 4, 5, True, True, Cure.RESTART),
        ("xA1", 4, 5, False, True, Cure.STOP),
        ("xA1#", 4, 5, True, True, Cure.STOP),
        ("x~ x~ x~", 4, 5, True, True, Cure.STOP),
        ("xA1 +xA1", 4, 4, True, True, Cure.TRY_SPARE),
        ("xA1 +xA1", 4, 3, True, True, Cure.EXCHANGE),
        ("xA1 xA1", 4, 4, True, True, Cure.EXCHANGE),
        ("xA1 xA1", 1, 1, True, True, Cure.TRY_SPARE),
        ("xA1 xA1", 4, 3, True, True, Cure.EXCHANGE),
        ("xA1 xA1", 1, 0, True, True, Cure.RESTART),
        ("xA1!", 4, 4, False, True, Cure.SWAP),
        ("xA1!", 4, 3, False, True, Cure.SHRINK),
        ("xA1!", 3, 2, False, True, Cure.REQUEUE),
        ("xA1!", 3, 2, True, False, Cure.STOP),
    ],
)
def test_the_cheapest_cure(story, size, fit_nodes, restarts_left, can_requeue, cure):
    finding = judge(list(failures(story, size, elapsed=450)))
    assert choose(finding, Means(size, min(size, 3), fit_nodes, restarts_left, can_requeue)) is cure


def test_faults_that_strike_at_random_never_stop_a_job_that_gets_on():
    for seed in range(200):
        chance, history = random.Random(seed), []
        size = chance.choice([2, 8, 512])
        for _ in range(50):
            place = chance.randrange(size)
            sign = chance.choice([Sign.NONE, Sign.OUTSIDE])
            history.append(
                Failure(chance.choice("xy"), {f"n{place}": place}, size, True, sign, 999)
            )
            assert judge(history).blame in (Blame.NOBODY, Blame.SUSPECT), seed


@pytest.mark.parametrize(
    ("story", "elapsed", "is_over"),
    [
        ("x~ x~ x~", 449, False),
        ("x~ x~ x~", 450, True),
        ("x~ x~", 1800, False),
        ("x~ y x~ x~", 300, True),
        ("y y x~ x~ x~", 300, False),
        ("x~ x~ +x~ x~", 1800, False),
    ],
)
def test_an_outage_gets_a_quarter_of_an_hour_and_three_attempts(story, elapsed, is_over):
    assert (judge(list(failures(story, 2, elapsed))).blame is Blame.OUTAGE) == is_over


@pytest.mark.parametrize(("size", "blame"), [(2, Blame.OUTAGE), (3, Blame.NODE)])
def test_a_broken_link_between_the_only_two_nodes_is_not_held_against_one(size, blame):
    story = failures("xA1~ xA1~ xA0~ xA0~ xA0~ xA0~", size, elapsed=180)
    assert judge([replace(each, in_transport=True) for each in story]).blame is blame


@pytest.mark.parametrize(("elapsed", "blame"), [(179, Blame.SUSPECT), (180, Blame.NODE)])
def test_an_outage_that_only_one_node_meets_gets_its_quarter_of_an_hour_too(elapsed, blame):
    assert judge(list(failures("xA1~ xA1~ xA0~ xA0~ xA0~ xA0~", 2, elapsed))).blame is blame


def test_the_pauses_grow_until_the_job_gets_on():
    history = list(failures("x~ x~ x~ x~ x~ x~ x~ x~ +x~ x~ y", 2))
    pauses = [pause_after(judge(history[: n + 1]).outages) for n in range(len(history))]
    assert pauses == [0, 4, 8, 16, 32, 64, 120, 120, 0, 4, 0]


@pytest.mark.parametrize(
    ("story", "place", "expected"),
    [("xA1 xA1", 0, True), ("xA1 xA1", 1, False), ("xA1~ xA1~", 0, False), ("", 0, False)],
)
def test_the_others_get_time_to_fail_only_before_a_finding(story, place, expected):
    assert is_on_trial(list(failures(story, 2)), {"A": place}) == expected


@pytest.mark.parametrize(
    ("past", "step", "saved", "trained", "has_got_on"),
    [
        (AttemptEnded(), None, False, 599, False),
        (AttemptEnded(), None, False, 600, True),
        (AttemptEnded(), None, True, 1, True),
        (AttemptEnded(saved=True), None, False, 3599, False),
        (AttemptEnded(saved=True), None, False, 3600, True),
        (AttemptEnded(progressed=True), None, False, 1, True),
        (AttemptEnded(step=50), 50, False, 9999, False),
        (AttemptEnded(step=50), 51, False, 1, True),
    ],
)
def test_what_counts_as_progress(past, step, saved, trained, has_got_on):
    progress = Progress([past])
    progress.note(step, saved, trained)
    assert progress.since_last_failure == has_got_on


def test_a_node_that_has_only_the_last_failures_of_an_outage_is_not_bad():
    story = failures("xB0~ xC2~ xB0~ xA1~ xA1~ xA0~", 4, elapsed=180)
    assert judge(list(story)).blame is Blame.OUTAGE
