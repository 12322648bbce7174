"""--recover, when a node fails."""

import json
import os
import re
import signal

import pytest
from recovering import (
    HEADING,
    agent_on,
    bad_nodes,
    finish,
    helper_of,
    history,
    on_four_nodes,
    places,
    submit,
)

from harness import CASES, CTL, without_torch

pytestmark = [without_torch, on_four_nodes]

SOON = "--heartbeat-timeout=5"
DEAF = "signal.signal(signal.SIGTERM, signal.SIG_IGN)"


@pytest.mark.each_release
def test_a_spare_takes_the_place_of_a_killed_node_and_the_story_is_told(slurm):
    run = submit(slurm, "--nnodes=3", "--on-event=cat >>events", nodes=4)
    assert places(run, 3) == {0: "node01", 1: "node02", 2: "node03"}
    status = slurm.login(CTL, "status", "--json", run.job)
    assert status.finish() == 0
    states = [each["state"] for each in json.loads(status.lines[-1])["nodes"]]
    assert states == ["running", "running", "running", "spare"]
    assert " is running, after 1 attempt" in history(slurm, run)
    slurm.control("kill", "node02")
    assert places(run, 6) == {0: "node01", 1: "node04", 2: "node03"}
    assert finish(slurm, run) == 0
    assert "swapping node04 in for node02, since node02 is out of service" in run.output
    assert "succeeded, after 2 attempts in 1 allocation" in run.notices[-1]
    assert "attempt 0 ended: node02: the agent" in history(slurm, run)
    assert bad_nodes(slurm, run) == ["node02"]
    events = list(map(json.loads, (slurm.lab.folder / "events").read_text().splitlines()))
    assert [each["event"] for each in events] == ["failure", "swap", "end"]
    assert events[1]["nodes"] == ["node02"] and events[2]["exit_code"] == 0


def test_the_store_moves_with_node_rank_0(slurm):
    run = submit(slurm)
    places(run, 2)
    helper_of(agent_on(slurm, "node01"), "store_process").kill()
    assert places(run, 4) == {0: "node01", 1: "node02"}
    agent_on(slurm, "node01").kill()
    assert places(run, 6) == {0: "node03", 1: "node02"}
    assert finish(slurm, run) == 0
    assert "node01: the store's process was killed by SIGKILL" in run.output
    assert run.output.count("with 10.77.0.3") == 2


@pytest.mark.parametrize("fault", ["cut", "frozen agent"])
def test_a_silent_nodes_ranks_are_dead_before_the_next_attempt(slurm, fault):
    run = submit(slurm, SOON, code=f"node == 'node02' and {DEAF}")
    places(run, 2)
    if fault == "cut":
        slurm.control("cut", "node02")
    else:
        agent_on(slurm, "node02").send_signal(signal.SIGSTOP)
    assert places(run, 4) == {0: "node01", 1: "node03"}
    assert finish(slurm, run) == 0
    starts = dict(map(str.split, (slurm.lab.folder / "starts").read_text().splitlines()))
    assert (slurm.lab.folder / "pulse-node02").stat().st_mtime < float(starts["node03"])
    assert bad_nodes(slurm, run) == ["node02"]


def test_a_node_that_is_lost_before_any_agent_has_come_gets_the_job_requeued(slurm):
    """srun then gives the whole step up. The prefix stands for a Python that is slow to start."""
    slurm.lab.env["TMPDIR"] = "/dev/shm"
    gate = slurm.lab.gate()
    slow = slurm.lab.script('[ "$SLURM_RESTART_COUNT" ] || exec sleep 600; exec "$@"', "slow")
    line = f"exec safelaunch --recover --nnodes 2 --agent-prefix 'sh {slow}' --no-python true"
    wait = f'[ "$SLURM_RESTART_COUNT" ] || {{ echo allocated; cat {gate}; }}'
    run = slurm.sbatch(f"{HEADING}\n{wait}\n{line}", "--nodes=3")
    run.expect("allocated")
    slurm.control("kill", "node03")
    gate.write_text("")
    assert run.finish() == 0
    assert "succeeded, after 1 attempt in " in run.notices[-1]
    assert "requeueing with no running step left" in run.output


def test_a_step_that_can_start_nowhere_is_not_requeued(slurm):
    run = submit(slurm, "--agent-prefix=false")
    assert run.finish() == 1
    assert "srun exited with code 1 before the job could start" in run.notices[-1]
    assert "requeu" not in run.output


def test_a_broken_spare_is_dropped_and_a_job_without_one_shrinks(slurm):
    run = submit(slurm, SOON, "--nnodes=1:2", nodes=4)
    places(run, 2)
    helper_of(agent_on(slurm, "node03"), "guard_process").kill()
    run.expect("warning: going on without node03: the guard was killed; 1 spare left")
    slurm.set_state("node02", "drain")
    assert places(run, 4) == {0: "node01", 1: "node04"}
    slurm.set_state("node04", "down")
    assert places(run, 5) == {0: "node01"}
    assert finish(slurm, run) == 0
    assert "node02: SLURM has it draining (a bad fan)" in run.output
    assert "going on with 1 node and no spare" in run.output
    assert bad_nodes(slurm, run) == ["node03", "node02", "node04"]


@pytest.mark.each_release
def test_without_a_spare_the_job_is_requeued_and_keeps_its_exclusions(slurm):
    heading = "#SBATCH -k --requeue --exclude=node04"
    run = submit(slurm, SOON, code="node == 'node02' and sys.exit(94)", nodes=2, heading=heading)
    run.expect("rank 1 of 2 on node03")
    assert "ExcNodeList=node04,node02" in slurm.ask("scontrol", "show", "job", run.job)
    assert finish(slurm, run) == 0
    assert "warning" not in run.output
    assert "succeeded, after 2 attempts in 2 allocations" in history(slurm, run)
    assert bad_nodes(slurm, run) == ["node02"]


@pytest.mark.parametrize("fault", ["down", "cut"])
@pytest.mark.each_release
def test_the_survivors_of_the_batch_host_have_the_job_requeued(slurm, fault):
    run = submit(slurm, SOON)
    places(run, 2)
    if fault == "cut":
        slurm.control("cut", "node01")
    else:
        slurm.set_state("node01", "down")
    run.expect("rank 0 of 2 on node02")
    assert finish(slurm, run) == 0
    why = "the batch host was lost"
    if (fault, slurm.release) == ("down", "newest"):  # the head lives on, and may learn of it first
        why += "|SLURM has it down"
    assert re.search(f"requeued: node01: ({why})", history(slurm, run))
    assert bad_nodes(slurm, run) == ["node01"]


def test_they_do_so_too_if_srun_is_the_first_there_to_die(slurm):
    run = submit(slurm)
    places(run, 2)
    srun, shepherd = (each for each in slurm.lab.processes() if each.name() == "srun")
    srun, shepherd = (srun, shepherd) if shepherd.ppid() == srun.pid else (shepherd, srun)
    srun.parent().suspend()
    srun.kill()
    slurm.set_state("node01", "down")
    slurm.control("kill", "node01")
    run.expect("rank 0 of 2 on node02")
    assert finish(slurm, run) == 0


def test_a_batch_host_that_is_cut_off_from_its_spare_writes_nothing_beside_the_requeued_job(slurm):
    run = submit(slurm, SOON, "--nnodes=1", code=DEAF, nodes=2)
    assert places(run, 1) == {0: "node01"}
    slurm.control("cut", "node01")
    run.expect("rank 0 of 1 on node02")
    assert finish(slurm, run) == 0
    starts = dict(map(str.split, (slurm.lab.folder / "starts").read_text().splitlines()))
    assert (slurm.lab.folder / "pulse-node01").stat().st_mtime < float(starts["node02"])
    assert bad_nodes(slurm, run) == ["node01"]


def test_a_job_stays_on_a_draining_node_if_slurm_has_no_other(slurm):
    gate = slurm.lab.gate()
    line = f"exec safelaunch --recover --nnodes 4 {CASES / 'recovering_job.py'} pass"
    run = slurm.sbatch(f"{HEADING}\necho allocated; cat {gate}\n{line}", "--nodes=4")
    run.expect("allocated")
    slurm.set_state("node03", "drain")
    gate.write_text("")
    run.expect("warning: staying on node03, as no better node is available")
    assert finish(slurm, run) == 0
    assert "succeeded, after 1 attempt in 1 allocation" in run.notices[-1]


def test_the_one_node_that_had_joined_is_not_excluded_with_the_batch_host(slurm):
    gate = slurm.lab.gate()
    is_late = '[ "$SLURMD_NODENAME$SLURM_RESTART_COUNT" = node02 ]'
    note_pid = "echo $$ >pid-$SLURMD_NODENAME"
    late = slurm.lab.script(f'{note_pid}; {is_late} && cat {gate}; exec "$@"', "late")
    run = submit(slurm, SOON, f"--agent-prefix=sh {late}", "--event-log-handler=console")
    run.expect("node joined.*node03")
    slurm.control("cut", "node01")
    # So that it is node02 that has the job requeued: a survivor clears itself in any case.
    os.kill(int((slurm.lab.folder / "pid-node03").read_text()), signal.SIGKILL)
    gate.write_text("")
    run.expect("rank 0 of 2 on node02")
    assert finish(slurm, run) == 0
    assert bad_nodes(slurm, run) == ["node01"]


def test_a_cancelled_job_stays_so_and_blames_no_node(slurm):
    run = submit(slurm)
    places(run, 2)
    slurm.ask("scancel", run.job)
    run.finish()
    assert "received SIGTERM" in run.notices[-1]
    assert "stopped, after 1 attempt in 1 allocation" in history(slurm, run)
    assert bad_nodes(slurm, run) == []
