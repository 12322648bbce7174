"""The promises hold on 2,000 schedules, and the checks notice when they do not."""

import inspect

import pytest

from safelaunch_agent.protocol import coordinator, node
from simulation.transcript import Transcript
from simulation.world import World


@pytest.mark.parametrize("first", range(0, 2000, 250))
def test_the_promises_hold(first):
    for seed in range(first, first + 250):
        try:
            World(seed).run()
        except Exception as error:
            pytest.fail(f"{error!r}; see scripts/simulate --replay {seed}")


def test_a_seed_replays_as_the_same_story():
    stories = [str(World(3, Transcript()).run().transcript) for _ in range(2)]
    assert stories[0] == stories[1] and "StartRanks" in stories[0]


BUGS = {
    "the store closes before the nodes are clear": (
        coordinator,
        "self._slowest_stage() >= Stage.CLEAR",
        "self._slowest_stage() >= Stage.RETURNED",
        "the store closes",
    ),
    "a status from the last attempt counts for this one": (
        coordinator,
        "member.status.stage if member.progress else Stage.RUNNING",
        "member.status.stage",
        "the store closes|success for unfinished work",
    ),
    "a silent node is never given up": (
        coordinator,
        "self._drop_silent_nodes()",
        "pass",
        "does not end",
    ),
    "a node that is cut off assumes the best": (
        node,
        "self._directive.phase is not Phase.SWEEPING",
        "self._directive.phase is Phase.GATHERING",
        "success for unfinished work|does not end",
    ),
    "a node prefers its own failure to the head's verdict": (
        node,
        "self._verdict = directive.verdict\n",
        "self._verdict = Verdict(self._blame(self._incidents()) or directive.verdict.root_cause)\n",
        "another verdict",
    ),
}


@pytest.mark.parametrize(("module", "right", "wrong", "complaint"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(monkeypatch, module, right, wrong, complaint):
    source, name = inspect.getsource(module), module.__name__.rpartition(".")[2].title()
    assert source.count(right) == 1
    mutant = {"__name__": module.__name__}
    exec(source.replace(right, wrong), mutant)
    monkeypatch.setattr(module, name, mutant[name])
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(1, 2000):
            World(seed).run()
