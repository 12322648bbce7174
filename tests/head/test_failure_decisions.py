"""Failures, signals and lost nodes, decided by the pure state machines."""

import signal

import pytest

from safelaunch_agent.model.events import HeadGone, HungUp, Preempted, RankSeen, Signalled, Swept
from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.instructions import Release, SignalRank
from safelaunch_agent.model.messages import AgentKilled
from safelaunch_agent.model.phases import Phase
from safelaunch_agent.model.rank_messages import Arrived, Beat, Initialising, Returned, ScriptError
from simulated_job import SimulatedJob

LOST_PEER = ScriptError("RuntimeError: Connection closed by peer", Cause.LOST_PEER)


def signals(node):
    return [each.number for each in node.was_told(SignalRank)]


def test_the_others_stop_at_once_and_the_failing_rank_gets_its_time():
    job = SimulatedJob(shutdown=30)
    head, other = job.nodes
    other.say(Returned(3))
    assert signals(head) == [signal.SIGTERM]
    job.wait(29.5)
    assert signals(other) == [] and job.store_open
    job.wait(1)
    assert signals(other) == [signal.SIGKILL] and job.exit_codes == [3, 3]


def test_a_finished_rank_is_released_and_not_signalled():
    head, other = SimulatedJob().nodes
    head.say(Returned(0))
    head.say(Arrived(1, exiting=True))
    other.exit(1)
    assert head.was_told(Release) and signals(head) == []


def test_a_victim_that_reports_first_is_not_blamed():
    job = SimulatedJob()
    head, other = job.nodes
    other.stubborn = {0}
    head.say(Returned(1, LOST_PEER))
    head.exit(1)
    other.exit(-signal.SIGSEGV)
    assert job.exit_codes == [139, 139]
    assert job.root_cause == "rank 1 on node1: was killed by SIGSEGV"


@pytest.mark.parametrize("news_first", ["of the exit", "of the victim"])
def test_a_silent_exit_is_blamed_whichever_news_comes_first(news_first):
    job = SimulatedJob(size=1, ranks=2)
    (node,) = job.nodes
    for local_rank in (0, 1):
        node.say(Beat(0, False), local_rank)
        node.say(Initialising(), local_rank)
    if news_first == "of the exit":
        node.exit(0, local_rank=1)
    node.say(Returned(1, LOST_PEER))
    node.exit(0, local_rank=1)
    node.exit(1)
    assert job.root_cause == "rank 1 on node0: exited with code 0 while its peers still needed it"


def test_a_silent_exit_in_answer_to_our_signal_is_not_blamed():
    job = SimulatedJob()
    head, other = job.nodes
    other.stubborn = {0}
    other.say(Initialising())
    head.say(Returned(1, LOST_PEER))
    head.exit(1)
    other.exit(0)
    assert job.root_cause.startswith("rank 0 on node0: RuntimeError")


def test_an_exit_code_given_in_answer_to_our_signal_does_not_count():
    job = SimulatedJob()
    head, other = job.nodes
    head.stubborn = {0}
    other.exit(5)
    head.exit(99)
    assert job.exit_codes == [5, 5]


def test_a_doubled_term_is_one_request_but_a_second_interrupt_kills():
    job = SimulatedJob()
    for node in job.nodes:
        node.stubborn = {0}
    for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT):
        job.nodes[1].handle(Signalled(number))
    assert [signals(node) for node in job.nodes] == [[signal.SIGTERM]] * 2
    job.nodes[1].handle(Signalled(signal.SIGINT))
    assert job.exit_codes == [143, 143]


def test_without_a_limit_of_the_users_a_stopped_rank_is_only_warned_of():
    job = SimulatedJob()
    job.nodes[1].handle(RankSeen(0, stopped=True))
    job.wait(3600)
    assert job.exit_codes == [None, None]
    assert job.notices == [
        "warning: rank 1 on node1 was stopped by a signal for 60 s; the job waits for a SIGCONT"
    ]


def test_a_rank_that_is_continued_in_time_is_healthy():
    job = SimulatedJob(ends_stopped_ranks=True)
    for stopped in (True, False, True):
        job.nodes[1].handle(RankSeen(0, stopped))
        job.wait(59)
    assert job.exit_codes == [None, None]
    job.wait(2)
    assert job.root_cause == "rank 1 on node1: was stopped by a signal for 60 s"


def test_a_short_cut_costs_nothing_even_when_it_swallows_the_barrier():
    job = SimulatedJob(barrier=600)
    head, other = job.nodes
    other.connected = False
    for node in job.nodes:
        node.say(Arrived(1, exiting=True))
    job.wait(59.5)
    other.connected = True
    job.wait(2)
    assert head.was_told(Release) and other.was_told(Release)
    assert signals(head) == signals(other) == []


def test_after_a_long_cut_both_sides_stop_and_name_the_other():
    job = SimulatedJob()
    job.nodes[1].connected = False
    job.wait(64)
    assert [str(node.verdict.root_cause) for node in job.nodes] == [
        "node1: the node was silent for 60 s",
        "node0: the head was silent for 60 s",
    ]


def test_a_node_that_gave_up_on_the_head_is_not_taken_for_a_finished_one():
    job = SimulatedJob()
    job.nodes[1].handle(HeadGone())
    assert job.exit_codes == [1, 1]


def test_losing_a_node_whose_ranks_have_succeeded_fails_nothing():
    job = SimulatedJob()
    head, other = job.nodes
    other.exit()
    other.running = False
    job.wait(100)
    head.exit()
    assert head.verdict.exit_code == 0


def test_a_finished_job_is_not_run_again_for_a_node_that_stops_hearing_the_head():
    job = SimulatedJob(max_restarts=1)
    head, other = job.nodes
    head.sweeps_at_once = False
    other.exit()
    other.handle(HeadGone())
    head.exit()
    head.handle(Swept())
    assert head.verdict.exit_code == 0 and len(head.placements) == 1


@pytest.mark.parametrize("guard_finishes", [True, False])
def test_the_store_waits_for_a_dead_agents_guard_while_that_speaks(guard_finishes):
    job = SimulatedJob()
    head, other = job.nodes
    other.running = False
    job.handle(AgentKilled("node1", clear=False))
    job.handle(HungUp("node1"))
    for _ in range(20):
        job.wait(1)
        job.handle(AgentKilled("node1", clear=False))
    assert not head.alive and job.store_open
    job.handle(AgentKilled("node1", clear=True)) if guard_finishes else job.wait(6)
    assert str(head.verdict.root_cause) == "node1: the agent was killed"


def test_a_node_that_hangs_up_has_a_moment_to_come_back():
    job = SimulatedJob()
    job.handle(HungUp("node1"))
    job.wait(30)
    assert job.exit_codes == [None, None]
    job.nodes[1].running = False
    job.handle(HungUp("node1"))
    job.wait(6)
    assert job.exit_codes == [1, None]


def test_a_signal_ends_the_wait_for_a_silent_head():
    job = SimulatedJob(heartbeat=float("inf"))
    other = job.nodes[1]
    other.connected = False
    other.handle(Signalled(signal.SIGTERM))
    job.wait(6)
    assert other.verdict.exit_code == 143


def test_a_rank_that_survives_sigkill_is_reported_and_left():
    job = SimulatedJob(shutdown=1)
    head, other = job.nodes
    other.alive.clear()  # so that no signal has any effect
    head.exit(4)
    job.wait(12)
    assert job.exit_codes == [4, 4]
    assert any("rank 1 on node1 survived SIGKILL" in notice for notice in job.notices)


@pytest.mark.parametrize("began_with", ["failure", "hang-up"])
def test_a_term_during_a_stop_still_has_its_verdict_before_slurms_kill(began_with):
    job = SimulatedJob(after_term=8)
    job.nodes[1].stubborn = {0}
    if began_with == "failure":
        job.nodes[0].exit(1)
    else:
        job.nodes[0].handle(Signalled(signal.SIGHUP))
    job.wait(5)
    for node in job.nodes:
        node.handle(Signalled(signal.SIGTERM))
    job.wait(7)
    assert job.nodes[1].alive
    job.wait(4)
    assert None not in job.exit_codes


def test_a_preempted_job_has_its_grace_time_on_every_node():
    job = SimulatedJob(after_term=28)
    job.nodes[1].stubborn = {0}
    for node in job.nodes:
        node.handle(Signalled(signal.SIGTERM))
    job.wait(5)
    job.handle(Preempted(300))
    job.wait(322)
    assert job.nodes[1].alive
    job.wait(4)
    assert job.exit_codes == [143, 143]
    assert any("still alive after 328 s" in notice for notice in job.notices)


def test_a_preempted_node_that_loses_the_head_ends_its_ranks_before_the_store_goes():
    job = SimulatedJob(after_term=28)
    job.nodes[1].stubborn = {0}
    for node in job.nodes:
        node.handle(Signalled(signal.SIGTERM))
    job.handle(Preempted(300))
    job.wait(100)
    job.nodes[1].handle(HeadGone())
    job.wait(27)
    assert job.nodes[1].alive
    job.wait(4)
    assert not job.nodes[1].alive


@pytest.mark.parametrize(("later", "blamed"), [(30, "rank 0"), (3600, "rank 1")])
def test_a_rank_that_left_early_is_no_suspect_for_what_comes_much_later(later, blamed):
    job = SimulatedJob()
    job.nodes[0].say(Arrived(1, exiting=False, unwinding=ScriptError("KeyError")))
    job.wait(later)
    job.nodes[1].say(Returned(1, LOST_PEER))
    job.nodes[1].exit(1)
    job.wait(40)
    assert job.root_cause.startswith(blamed)


@pytest.mark.parametrize("returncode", [0, 1])
def test_a_node_that_loses_the_head_while_the_store_closes_knows_of_the_success(returncode):
    job = SimulatedJob()
    first, other = job.nodes
    first.closes_store = False
    other.exit(0)
    first.exit(returncode)
    job.wait(5)
    assert job.machine.state.phase is Phase.CLOSING
    other.handle(HeadGone())
    assert other.verdict.exit_code == returncode
