"""On real processes: the ranks of a node that was given up never write beside the next attempt."""

import contextlib
import shutil
import signal
import subprocess

import psutil
import pytest

from harness import CASES, Nodes, assert_attempts_wrote_in_turn, free_port, without_torch

pytestmark = without_torch

SAVER = """
    import signal, sys
    signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit()))
    print("ready")
    signal.pause()
"""


def start_elastic_job(lab, *options, script=CASES / "shared_checkpoint.py"):
    """The head comes first."""
    meeting = "--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    job = Nodes(
        lab.launch(*meeting, f"--rdzv-conf=is_host={is_host}", *options, script)
        for is_host in (1, 0)
    )
    for run in job:
        run.expect(r"rank \d of 2")
    return job


def tree_of(run):
    agent = psutil.Process(run.process.pid)
    return [agent, *agent.children(recursive=True)]


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def test_a_frozen_agents_ranks_and_their_daemons_are_dead_before_the_next_attempt(lab):
    head, frozen = start_elastic_job(lab, "--heartbeat-timeout=3", "--shutdown-timeout=0")
    frozen.signal(signal.SIGSTOP)
    assert head.finish() == 0
    frozen.signal(signal.SIGCONT)
    assert frozen.finish() == 1
    assert_attempts_wrote_in_turn(lab)


def test_a_killed_agents_ranks_are_dead_before_the_next_attempt(lab):
    head, killed = start_elastic_job(lab, "--heartbeat-timeout=600", "--shutdown-timeout=0")
    killed.signal(signal.SIGKILL)
    assert head.finish() == 0
    killed.finish()
    assert_attempts_wrote_in_turn(lab)


def test_a_node_whose_processes_all_die_is_not_waited_for(lab):
    head, killed = start_elastic_job(lab, "--heartbeat-timeout=600", "--shutdown-timeout=0")
    processes = tree_of(killed)
    signal_all(processes, signal.SIGSTOP)
    signal_all(processes, signal.SIGKILL)
    assert head.finish() == 0
    assert "the agent is gone" in head.output
    killed.finish()
    for folder in lab.temp.iterdir():  # nobody was left to remove it
        shutil.rmtree(folder)


@pytest.mark.long
def test_a_job_that_is_suspended_for_longer_than_the_lease_goes_on(lab):
    gate = lab.gate()
    script = lab.script("""
        import os
        print("rank", os.environ["RANK"], "of", os.environ["WORLD_SIZE"])
        os.environ["RANK"] == "1" and open("gate").read()
    """)
    job = start_elastic_job(lab, "--heartbeat-timeout=3", script=script)
    processes = [each for run in job for each in tree_of(run)]
    signal_all(processes, signal.SIGSTOP)
    with pytest.raises(subprocess.TimeoutExpired):
        job[0].process.wait(12)
    signal_all(processes, signal.SIGCONT)
    gate.write_text("")
    assert job.finish() == [0, 0] and not job.notices


def test_without_a_next_attempt_a_node_that_loses_the_head_may_save(lab):
    head, other = lab.nodes("--heartbeat-timeout=3", lab.script(SAVER))
    other.expect("ready")
    head.signal(signal.SIGSTOP)
    assert other.finish() == 1 and "saved" in other.lines
    head.signal(signal.SIGCONT)
    head.finish()
