"""--recover, when ranks fail: is it the node, or the code?"""

import re

import pytest
from recovering import bad_nodes, finish, history, submit

from harness import CTL, without_torch

pytestmark = [without_torch, pytest.mark.parametrize("slurm", ["three nodes"], indirect=True)]


def test_an_error_that_follows_its_rank_ends_the_job_after_three_attempts(slurm):
    run = submit(slurm, "--heartbeat-timeout=10", code="rank == 1 and {}['label']")
    assert run.finish() == 1
    assert run.output.count("rank 1 of 2 on node02") == 2 and run.output.count("rank 1 of 2") == 3
    assert "root cause: rank 1 on node0" in run.notices[-1]
    assert "the code or the data, since the same error has come 3 times" in run.output
    assert bad_nodes(slurm, run) == []


def test_an_error_that_stays_with_its_node_has_a_spare_swapped_in(slurm):
    run = submit(slurm, "--heartbeat-timeout=6", code="node == 'node02' and os.abort()")
    run.expect("rank 0 of 2 on node03")
    assert finish(slurm, run) == 0
    assert "restarting in place, since nothing points at node02 (restart 1 of 100)" in run.output
    assert "the ranks of node02 and node01, since node02 alone has failed 2 times" in run.output
    assert "node03 in for node02, since node02 alone has failed 3 times" in run.output
    assert bad_nodes(slurm, run) == ["node02"]


def test_a_job_that_saves_between_its_crashes_goes_on(slurm):
    crash = "pathlib.Path('model.pt').write_text(str(restarts)); 1 / 0"
    run = submit(slurm, code=f"if restarts < 4 and rank == restarts % 2: {crash}")
    run.expect("restart 4 of 100")
    assert finish(slurm, run) == 0
    assert "succeeded, after 5 attempts" in history(slurm, run)
    assert bad_nodes(slurm, run) == []


OUTAGE = "raise ConnectionRefusedError(111, 'the data server is away')"


def test_an_outage_is_waited_out(slurm):
    run = submit(slurm, code=f"if restarts < 3: {OUTAGE}")
    run.expect("restart 3 of 100")
    assert finish(slurm, run) == 0
    assert re.findall(r"the next attempt starts in (\d+) s", run.output) == ["4", "8"]
    assert "the code" not in run.output and bad_nodes(slurm, run) == []


def test_a_request_the_warning_and_a_signal_each_end_a_pause(slurm):
    slurm.lab.allow_any_time("recovery.cures.FIRST_PAUSE", "recovery.cures.LONGEST_PAUSE")
    run = submit(slurm, code=OUTAGE)
    run.expect("the next attempt starts in")
    assert slurm.login(CTL, "restart", run.job).finish() == 0
    run.expect("the next attempt starts in", 2)
    slurm.ask("scancel", "--batch", "--signal=USR1", run.job)
    run.expect("requeueing, since the time limit is near")
    run.expect("the next attempt starts in", 3)
    slurm.ask("scancel", run.job)
    run.finish()
    assert "stopped, after 4 attempts in 2 allocations" in history(slurm, run)


def test_a_job_whose_saves_fail_now_and_then_finishes_and_blames_no_node(slurm):
    save = "pathlib.Path('model.pt').write_text(str(restarts)); raise OSError(116, 'Stale handle')"
    run = submit(slurm, code=f"if rank == 0 and restarts < 7: {save}")
    run.expect("restart 7 of 100")
    assert finish(slurm, run) == 0
    assert "trying node03 in place of node01" in run.output
    assert "trying node01 in place of node03" in run.output
    assert "administrators" not in run.output and bad_nodes(slurm, run) == []


def test_a_state_file_that_each_start_rewrites_is_no_progress(slurm):
    code = "if rank == 0: pathlib.Path('state.pt').write_text('{}'); open('/no/such/shard')"
    run = submit(slurm, code=code)
    assert run.finish() == 1
    assert "after 3 attempts" in run.output and "it is the code or the data" in run.output


def test_no_node_is_blamed_by_a_script_that_blames_all(slurm):
    run = submit(slurm, code="time.sleep(rank); sys.exit(94)")
    assert run.finish() == 94
    assert "code 94 on most nodes" in run.output and "after 3 attempts in 1 alloc" in run.output
    assert bad_nodes(slurm, run) == []


def test_a_script_can_forbid_a_restart_and_is_told_what_its_job_lacks(slurm):
    slurm.lab.script("raise SystemExit('the agent has imported this')", "selectors.py")
    run = submit(slurm, code="sys.exit(93)", heading="#SBATCH --no-requeue")
    assert run.finish() == 93
    assert "add: #SBATCH --no-kill" in run.output and "add: #SBATCH --requeue" in run.output
    assert "after 1 attempt" in run.output and "has exited with code 93" in run.output


def test_a_thread_that_is_cut_after_the_script_brings_no_restart(slurm):
    script = slurm.lab.script("""
        import threading, time

        def poll():
            while True:
                time.sleep(0.1)

        threading.Thread(target=poll).start()
    """)
    run = submit(slurm, "--exit-timeout=0.1", command=[script])
    assert run.finish() == 95
    assert "work may be lost in thread" in run.notices[-1]
    assert "failed, after 1 attempt" in history(slurm, run) and bad_nodes(slurm, run) == []


def test_a_dry_run_shows_the_defaults_and_what_overrides_them(slurm):
    run = submit(slurm, "--dry-run", "--hang-timeout=60")
    assert run.finish() == 0
    assert "keeps 2 nodes going, with 1 spare" in run.output and "--no-kill" in run.output
    assert "--max-restarts 100, from --recover" in run.output
    assert "--hang-timeout 60.0, from the command line" in run.output
    assert not (slurm.lab.folder / ".state").exists()


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("srun -N1 safelaunch --recover", "write `exec safelaunch`, without srun"),
        ("safelaunch --recover --master-port=29500", "drop the options for an address"),
        ("safelaunch --recover --nnodes=3", "the allocation has 2 node(s)"),
        ("safelaunch --recover --history-dir=/proc/none", "cannot keep the job's history in"),
        ("env -u SLURM_JOB_ID safelaunch --recover", "needs a SLURM job"),
    ],
)
def test_what_cannot_work_is_refused(slurm, line, complaint):
    run = slurm.sbatch(f"{line} {slurm.lab.script('')}", "--nodes=2")
    assert run.finish() == 2 and complaint in run.notices[-1]
