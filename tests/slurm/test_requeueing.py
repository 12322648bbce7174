"""A requeue that cannot be had, must be asked for again, or would wait for nodes for ever."""

import json
import os
from pathlib import Path

import pytest
from recovering import HEADING, agent_on, bad_nodes, finish, history, on_four_nodes, places, submit

from harness import without_torch

pytestmark = without_torch

PAUSES = """
    import os, signal
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
    print("allocation", count := os.environ.get("SLURM_RESTART_COUNT", "0"))
    count == "0" and signal.pause()
"""
SOON = "--heartbeat-timeout=5"
AWAY = "Unable to contact slurm controller (connect failure)"


def pause(slurm, line, *options):
    """`line` is all of the batch script but the Python script, which ends well at the warning."""
    run = slurm.sbatch(f"{line} {slurm.lab.script(PAUSES)}", "--nodes=2", *options)
    run.expect("allocation 0", count=2)
    slurm.ask("scancel", "--signal=USR1", run.job)
    return run


def failing(slurm, program, request, error, times=1000):
    """A line for the batch script, after which `program` fails whenever it gets that word."""
    wrapper = f"""
        #!/bin/bash
        if [[ " $* " == *" {request} "* ]] && echo >>tries && (($(wc -l <tries) <= {times})); then
            echo "{error}" >&2; exit 1
        fi
        exec /usr/bin/{program} "$@"
    """
    slurm.lab.script(wrapper, f"failing/{program}").chmod(0o755)
    return f"PATH={slurm.lab.folder}/failing:$PATH"


def long(*cases):
    return [pytest.param(each, marks=pytest.mark.long) for each in cases]


def shown(slurm, job):
    return slurm.ask("scontrol", "show", "job", job)


@pytest.mark.parametrize(
    ("option", "error", "why"),
    [
        ("--max-requeues=0", "", "--max-requeues is 0"),
        ("", "Access/permission denied", "SLURM refuses: Access/permission denied"),
    ],
    ids=["used up", "refused"],
)
def test_a_job_that_pauses_and_is_not_requeued_says_so_everywhere(slurm, option, error, why):
    lab = slurm.lab
    agent = lab.script(
        """
        safelaunch "$@" & agent=$!
        trap 'kill -USR1 $agent' USR1
        wait; wait $agent; code=$?; echo $code >>codes; exit $code
        """,
        "agent",
    )
    options = f"--nnodes 2 --requeue {option} --report report --on-event 'cat >>events'"
    line = f"{failing(slurm, 'scontrol', 'requeue', error)}\nsrun bash {agent} {options}"
    run = slurm.sbatch(f"{line} {lab.script(PAUSES)}", "--nodes=2")
    run.expect("allocation 0", count=2)
    after = f"--dependency=afterok:{run.job}", "--kill-on-invalid-dep=yes", "--output=/dev/null"
    follower = slurm.submit(*after, "--wrap=touch followed")
    slurm.ask("scancel", "--signal=USR1", run.job)
    assert run.finish() == 96 and (lab.folder / "codes").read_text().split() == ["96", "96"]
    pause = "the script has ended after the warning, perhaps with work left"
    last = f"stopped: {pause}, and is not requeued, since {why}"
    assert run.notices[-1] == f"safelaunch: {last}"
    report = json.loads((lab.folder / "report").read_text())
    assert (report["outcome"], report["exit_code"]) == ("stopped", 96)
    assert report["root_cause"]["kind"] == "paused" and why in report["root_cause"]["what"]
    end = json.loads((lab.folder / "events").read_text().splitlines()[-1])
    assert (end["event"], end["exit_code"], end["text"]) == ("end", 96, last)
    follower.finish()
    assert "CANCELLED" in shown(slurm, follower.job) and not (lab.folder / "followed").exists()


def test_a_script_that_takes_the_warning_with_sigwait_has_paused_too(slurm):
    script = slurm.lab.script("""
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        print("ready")
        signal.sigwait([signal.SIGUSR1])
    """)
    run = slurm.sbatch(f"exec safelaunch --requeue --max-requeues 0 {script}", "--nodes=1")
    run.expect("ready")
    slurm.ask("scancel", "--batch", "--signal=USR1", run.job)
    assert run.finish() == 96


def test_the_history_of_a_job_that_may_not_be_requeued_ends_in_its_pause(slurm):
    run = pause(slurm, "exec safelaunch --recover --nnodes 2", "--no-requeue")
    assert run.finish() == 96
    assert "since SLURM does not allow it" in run.notices[-1]
    assert "stopped, exit code 96" in history(slurm, run)


def test_a_pause_keeps_the_scripts_own_code_if_no_requeue_was_asked_for(slurm):
    run = pause(slurm, "exec safelaunch --nnodes 2")
    assert (run.finish(), run.notices) == (0, [])


def test_srun_does_not_end_a_requeue_that_has_to_be_asked_for_again(slurm):
    away = failing(slurm, "scontrol", "requeue", AWAY, times=3)
    run = pause(slurm, f"{away}\nsrun --wait=1 --kill-on-bad-exit safelaunch --nnodes 2 --requeue")
    run.expect("DUE TO JOB REQUEUE")
    assert "Restarts=1" in shown(slurm, run.job)
    slurm.ask("scancel", run.job)
    run.finish()


@pytest.mark.parametrize(("request_", "node"), [("show job", "node02"), ("requeue", None)])
def test_a_signal_to_the_batch_script_or_an_agent_ends_the_wait_to_requeue(slurm, request_, node):
    away = failing(slurm, "scontrol", request_, AWAY)
    run = pause(slurm, f"{away}\nexec safelaunch --nnodes 2 --requeue")
    run.expect("waiting for SLURM, to have the job requeued")
    if node:
        agent_on(slurm, node).terminate()
    else:
        slurm.ask("scancel", "--batch", "--signal=TERM", run.job)
    assert run.finish() == 96
    assert run.notices[-1].endswith("is not requeued, since the job was told to stop")
    assert "Restarts=0" in shown(slurm, run.job)


@on_four_nodes
@pytest.mark.long
def test_a_history_that_cannot_be_read_keeps_no_survivor_from_requeueing(slurm):
    run = submit(slurm, SOON, "--history-dir=history")
    places(run, 2)
    (folder,) = Path(slurm.lab.folder, "history").glob("*@*")
    os.mkfifo(hangs := folder / "000-hangs.json")
    slurm.set_state("node01", "down")
    run.expect("requeueing job 1, since its batch host, node01, is lost")
    run.expect("waiting for the history in")  # in the next allocation
    with hangs.open("w"):
        hangs.unlink()
    run.expect("rank 0 of 2 on node02")
    assert finish(slurm, run) == 0


@on_four_nodes
@pytest.mark.long
@pytest.mark.parametrize(("lost", "nnodes"), [("node02", 4), ("node01", 4), ("node01", 3)])
def test_a_job_that_has_lost_one_of_all_nodes_does_not_wait_for_its_repair(slurm, lost, nnodes):
    if (slurm.release, nnodes) == ("22.05", 3):
        pytest.skip("without a database, it refuses to change a job that has lost a node")
    heading = f"{HEADING} --ntasks-per-node=8"
    run = submit(slurm, SOON, f"--nnodes={nnodes}", nodes=4, heading=heading)
    places(run, nnodes)
    slurm.control("kill", lost)
    slurm.set_state(lost, "down")
    if nnodes == 4:
        run.finish()
        assert f"not requeued, since SLURM has no 4 nodes for the job without {lost}" in run.output
    else:
        run.expect("keeps 3 nodes going, with 0 spares")
        assert finish(slurm, run) == 0


unlike_nodes = pytest.mark.parametrize("slurm", ["unlike nodes"], indirect=True)
SECOND_IS_BAD = "node == 'node02' and sys.exit(94)"


@unlike_nodes
@pytest.mark.parametrize(
    "wish",
    [
        "--constraint=fast",
        *long("--partition=small", "--nodelist=node[01-02]", "--exclude=node[03-04]"),
        *long("--gpus-per-node=2", "--gpus=4", "--mem=12G"),
    ],
)
@pytest.mark.each_release
def test_a_job_that_no_other_node_can_serve_stops_and_says_why(slurm, wish):
    run = submit(slurm, SOON, code=SECOND_IS_BAD, nodes=2, heading=f"{HEADING} {wish}")
    assert run.finish() == 94
    assert "not requeued, since SLURM has no 2 nodes for the job without node02" in run.output
    assert "Restarts=0" in shown(slurm, run.job)
    assert "failed, exit code 94" in history(slurm, run)


@unlike_nodes
@pytest.mark.long
def test_a_job_with_two_partitions_goes_on_in_the_other(slurm):
    heading = f"{HEADING} --partition=small,main"
    run = submit(slurm, SOON, code=SECOND_IS_BAD, nodes=2, heading=heading)
    run.expect("rank 1 of 2 on node03")
    assert finish(slurm, run) == 0


@unlike_nodes
@pytest.mark.parametrize(
    "wish", ["--ntasks-per-node=8", *long("--nodelist=node[01-04]", "--gpus=4")]
)
def test_a_job_that_has_every_node_asks_for_fewer_spares(slurm, wish):
    code = f"{SECOND_IS_BAD}; signal.signal(signal.SIGUSR1, lambda *_: os._exit(0)); print('set')"
    run = submit(slurm, SOON, code=code, nodes=4, heading=f"{HEADING} {wish}")
    run.expect("rank 1 of 2 on node03")
    run.expect("(?m)^set", count=3)
    slurm.ask("scancel", "--batch", "--signal=USR1", run.job)
    run.expect("asking for 3 nodes, since SLURM has no 4 for the job without node02")
    run.expect("keeps 2 nodes going, with 1 spare")
    assert finish(slurm, run) == 0
    assert bad_nodes(slurm, run) == ["node02"]


@unlike_nodes
@pytest.mark.long
def test_no_node_is_excluded_where_slurm_does_not_say_whether_others_would_do(slurm):
    heading = f"{HEADING} -p small\n{failing(slurm, 'sbatch', '--test-only', 'Access denied')}"
    run = submit(slurm, SOON, "--max-requeues=1", code=SECOND_IS_BAD, nodes=2, heading=heading)
    assert run.finish() == 1
    assert "cannot learn whether the job can do without node02 (Access denied)" in run.output
    assert "--max-requeues is 1" in run.output
