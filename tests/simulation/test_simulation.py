"""The promises hold on 2,000 schedules, and the checks notice when they do not."""

import pytest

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


@pytest.mark.parametrize(
    "seed",
    [30343, 61635, 98195],
    ids=["fenced between ticks", "fenced as it starts", "a node leaves after its rank has"],
)
def test_a_rare_schedule_comes_to_a_verdict(seed):
    assert World(seed).run().head.verdict is not None


@pytest.mark.parametrize("trains", [False, True])
def test_a_seed_replays_as_the_same_story(trains):
    seed = next(seed for seed in range(1, 100) if World(seed).trains == trains)
    stories = [str(World(seed, Transcript()).run().transcript) for _ in range(2)]
    assert stories[0] == stories[1] and "hears" in stories[0]


@pytest.mark.parametrize("bug", BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    bug.plant(monkeypatch)
    with pytest.raises(AssertionError, match=bug.complaint):
        for world in map(World, range(1, 20_000)):
            if world.size <= 5 and bug.shows_in(world):
                world.run()
