"""The promises hold on 2,000 schedules, and the checks notice when they do not."""

import subprocess
import sys
from typing import get_args

import pytest

from harness import ROOT
from safelaunch_agent.model import events
from simulation.bugs import BUGS
from simulation.transcript import Transcript
from simulation.world import World


@pytest.mark.parametrize("first", range(0, 2000, 250))
def test_the_promises_hold(first):
    for seed in range(first, first + 250):
        try:
            World(seed).run()
        except Exception as error:
            pytest.fail(f"{error!r}; see scripts/simulate --replay {seed}")


RARE = {
    "fenced between ticks": 30343,
    "fenced as it starts": 61635,
    "a node leaves after its rank has": 98195,
    "the batch host is cut off as the job succeeds": 2691,
    "it is cut off during the check": 93279,
    "the warning comes as a pause ends": 35979,
    "an isolated head kills the last rank": 41206,
}


@pytest.mark.parametrize("seed", RARE.values(), ids=RARE)
def test_a_rare_schedule_comes_to_a_verdict(seed):
    assert World(seed).run().head.verdict is not None


@pytest.mark.parametrize("trains", [False, True])
def test_a_seed_replays_as_the_same_story(trains):
    seed = next(seed for seed in range(1, 100) if World(seed).trains == trains)
    stories = [str(World(seed, Transcript()).run().transcript) for _ in range(2)]
    assert stories[0] == stories[1] and "hears" in stories[0]


def test_rewording_every_message_changes_no_decision():
    def digests(*options):
        """Without assertions, since the checks of the promises do read our words."""
        command = [sys.executable, "-OB", "-m", "simulation.reworded", *options]
        output = subprocess.check_output(command, cwd=ROOT / "tests", text=True)
        rows = [line.split() for line in output.splitlines()]
        return {seed: decisions for seed, decisions, _ in rows}, [words for *_, words in rows]

    (decisions, words), (new_decisions, new_words) = digests(), digests("--garble")
    assert new_words != words and new_decisions == decisions


NEVER_SENT = {
    events.Refused: "a node with a wrong secret reaches no head, so it is part of no job",
}


class Unheard(set):
    """In place of a transcript, it strikes out the kinds of event that are heard."""

    def add(self, now, who, verb, what):
        if verb == "hears":
            self.discard(type(what))


def test_every_kind_of_event_is_sent():
    unheard = Unheard({*get_args(events.NodeEvent), *get_args(events.CoordinatorEvent)})
    for seed in range(2000):
        if unheard > NEVER_SENT.keys():
            World(seed, unheard).run()
    assert unheard == NEVER_SENT.keys()


@pytest.mark.parametrize("bug", BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    bug.plant(monkeypatch)
    with pytest.raises(AssertionError, match=bug.complaint):
        for world in map(World, range(1, 20_000)):
            if world.size <= 5 and bug.shows_in(world):
                world.run()
