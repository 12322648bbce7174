"""Those who have no place in a job without a secret, decided by the pure state machines."""

import dataclasses
import random
import signal

import msgspec
import pytest
from msgspec.structs import replace

from safelaunch_agent.head.outsiders import MOST_SPARES
from safelaunch_agent.head.roster import Roster
from safelaunch_agent.model import instructions as do
from safelaunch_agent.model.events import Signalled
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.messages import AgentKilled, NodeStatus
from safelaunch_agent.model.phases import Stage
from safelaunch_agent.model.rank_messages import Returned, ScriptError
from simulated_job import SimulatedJob


class OpenJob(SimulatedJob):
    def __init__(self, **options):
        self.told = {}  # by node id
        super().__init__(is_open=True, **options)

    def perform(self, instruction):
        if isinstance(instruction, do.SendDirective):
            self.told.setdefault(instruction.node_id, []).append(instruction.directive)
        super().perform(instruction)

    def fail(self, node):
        node.say(Returned(1, ScriptError("ValueError: private words", Cause.RANK_FAILED)))
        node.exit(1)

    def lose(self, node):
        node.running = False
        self.wait(self.machine.state.roster.pace.lease + 2)


def nonsense(job, chance):
    info = job._info(
        f"stranger{chance.randrange(3)}",
        node_rank=chance.choice([None, None, -1, 0, 5]),
        head_address="192.0.2.1",
        past_restarts=9,
        past_ranks_last=600.0,
    )
    if chance.random() < 0.1:
        return AgentKilled(info.id, clear=chance.random() < 0.5)
    return NodeStatus(
        info,
        serial=chance.randrange(100),
        attempt=chance.randrange(2),
        stage=chance.choice([*Stage, *[Stage.CLEAR] * 9]),
        incidents=(Incident(Cause.RANK_FAILED, "node0", "a lie", rank=0),),
        stop_signal=chance.choice([None] * 5 + [signal.SIGINT]),
        kill_now=True,
        signals={signal.SIGUSR1: 3},
        warned=True,
    )


@pytest.mark.parametrize("agents", [None, 2], ids=["by hand", "by srun"])
def test_whatever_strangers_say_the_job_goes_its_way_and_tells_them_nothing(agents):
    def run(seed, noise):
        job, chance = OpenJob(max_restarts=1, agents=agents), random.Random(seed)
        for _ in range(2):
            for _ in range(noise):
                job.handle(nonsense(job, chance))
            job.fail(job.nodes[1])
            for _ in range(noise):
                job.handle(nonsense(job, chance))
        job.wait(10)
        assert not job.running
        return job

    def story(job):
        deeds = (
            [each for each in node.done if not isinstance(each, do.RenewLease)]
            for node in job.nodes
        )
        return [(node.placements, next(deeds), node.verdict) for node in job.nodes]

    undisturbed = run(0, noise=0)
    assert "private" in undisturbed.root_cause
    for seed in range(200):
        job = run(seed, noise=6)
        assert story(job) == story(undisturbed), seed
        told = [each for name, each in job.told.items() if name.startswith("stranger")]
        assert told and b"private" not in msgspec.msgpack.encode(told), seed


def test_a_spare_has_the_exit_code_and_the_rank_but_not_the_words():
    job = OpenJob()
    spare = job.join()
    job.fail(job.nodes[1])
    assert job.exit_codes == [1, 1, 1]
    assert str(spare.verdict.root_cause) == (
        "rank 1 on node1: rank failed; the job has no secret, so a spare is told no more"
    )


def test_a_spare_that_has_stepped_in_is_a_node_like_any_other():
    job = OpenJob()
    spare = job.join()
    job.lose(job.nodes[1])
    spare.handle(Signalled(signal.SIGUSR2))
    assert job.told["node0"][-1].signals == {signal.SIGUSR2: 1}
    job.fail(job.nodes[0])
    assert "private" in str(spare.verdict.root_cause) and spare.verdict == job.nodes[0].verdict


def test_a_spare_that_is_signalled_leaves_alone_also_while_the_job_waits_for_nodes():
    job = OpenJob(size=3, max_restarts=1, join=600)
    job.nodes[1].running = False
    job.lose(job.nodes[2])
    job.join().handle(Signalled(signal.SIGTERM))
    assert job.exit_codes == [None, None, None, 143]


def test_a_stranger_that_never_leaves_does_not_hold_the_head():
    job = OpenJob()
    status = NodeStatus(job._info("stranger"))
    job.handle(status)
    job.fail(job.nodes[1])
    job.handle(status)
    assert not job.running


def test_a_signal_from_somebody_who_left_before_the_start_reaches_no_rank():
    job = OpenJob(size=3, present=1)
    status = NodeStatus(job._info("stranger"), signals={signal.SIGUSR1: 1})
    job.handle(status)
    job.handle(replace(status, serial=1, stage=Stage.LEAVING))
    job.join().handle(Signalled(signal.SIGUSR2))
    job.join()
    directive = job.told["node0"][-1]
    assert directive.placement and directive.signals == {signal.SIGUSR2: 1}


def test_an_elastic_job_of_sruns_is_closed_once_all_its_agents_have_come():
    job = OpenJob(size=1, most=3, agents=3, present=2, last_call=0)
    assert job.join().placements
    job.lose(job.nodes[1])
    stranger = job.join()
    assert stranger.verdict.exit_code == 2 and not stranger.placements


def test_strangers_cannot_swell_the_job_without_end():
    job = OpenJob()
    for number in range(MOST_SPARES + 1):
        orders = job.machine.handle(NodeStatus(job._info(f"stranger{number}")), job.now)
    assert job.machine.state.roster.size == 2 + MOST_SPARES
    assert "1024 spares" in str(orders[0].directive.verdict.root_cause)


def test_a_node_rank_that_the_job_does_not_have_is_refused():
    job = OpenJob()
    roster = Roster(dataclasses.replace(job.machine.state.terms, has_node_ranks=True))
    for node_rank in (-1, 2):
        assert "out of range" in roster.conflict(job._info("stranger", node_rank=node_rank))
