"""The promises hold on 2,000 schedules, and the checks notice when they do not."""

import inspect

import pytest

from safelaunch_agent.protocol import coordinator, node, roster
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
        coordinator.Coordinator,
        "state.slowest_stage() >= Stage.CLEAR",
        "state.slowest_stage() >= Stage.RETURNED",
        "the store closes",
    ),
    "a status from the last attempt counts for this one": (
        roster.Member,
        "self.status.stage if self.progress else Stage.RUNNING",
        "self.status.stage",
        "the store closes|success for unfinished work",
    ),
    "a silent node is never given up": (
        coordinator.Coordinator,
        "self._membership.drop_silent_nodes()",
        "pass",
        "does not end",
    ),
    "a node that is cut off assumes the best": (
        node.Node,
        "self._directive.phase is not Phase.SWEEPING",
        "self._directive.phase is Phase.GATHERING",
        "success for unfinished work|does not end",
    ),
    "a passed check counts as the job's success": (
        node.Node,
        " or self._directive.script_follows",
        "",
        "success for unfinished work",
    ),
    "a node that comes late is not checked": (
        coordinator.Coordinator,
        "any(not member.checked",
        "all(not member.checked",
        "unchecked",
    ),
    "a node prefers its own failure to the head's verdict": (
        node.Node,
        "self._verdict = directive.verdict\n",
        "self._verdict = Verdict(self._blame(self._incidents()) or directive.verdict.root_cause)\n",
        "another verdict",
    ),
}


@pytest.mark.parametrize(("victim", "right", "wrong", "complaint"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(monkeypatch, victim, right, wrong, complaint):
    source, names = inspect.getsource(victim), dict(vars(inspect.getmodule(victim)))
    assert source.count(right) == 1
    exec(source.replace(right, wrong), names)
    for name, method in vars(names[victim.__name__]).items():
        if not name.startswith("__"):
            monkeypatch.setattr(victim, name, method)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(1, 2000):
            World(seed).run()


@pytest.mark.parametrize("seed", [64595, 92400], ids=["have ended", "never started"])
def test_a_node_without_ranks_does_not_hold_up_stop_requested(seed):
    assert World(seed).run().head.verdict.exit_code == 143
