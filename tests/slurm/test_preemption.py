"""SLURM's signals, with both ways of tracking processes."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import CASES, fresh_torch, without_torch

pytestmark = without_torch

tracking = pytest.mark.parametrize("slurm", ["cgroup", "linuxproc"], indirect=True)

LISTENER = """
    import os, signal, sys, time
    heard = []
    def hear(number, _):
        heard.append(signal.Signals(number).name)
        number == signal.SIGUSR1 and os.write(1, b"got USR1\\n")
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, hear)
    if not (worker := os.fork()):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(600)
    print("ready")
    while sys.argv[1] not in heard:
        time.sleep(0.1)
    print("saving")
    while os.environ["RANK"] == "1" and os.path.exists("hold"):
        time.sleep(0.1)
    print("heard", *heard, "; worker", "died" if os.waitpid(worker, os.WNOHANG)[0] else "lives")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # linuxproc's own copy may be yet to come
"""


def last_line(run):
    return [line for line in run.notices if "stopped" in line][-1]


@tracking
@pytest.mark.parametrize("line", ["srun safelaunch", "safelaunch"])
@fresh_torch
def test_usr1_to_the_tasks_lets_the_job_save_and_go_on(slurm, line):
    run = slurm.sbatch(f"{line} --nnodes 2 {CASES}/save_on_signal.py 0", "--nodes=2")
    run.expect("MARK training", count=2)
    slurm.ask("scancel", "--signal=USR1", run.job)
    assert run.finish() == 0
    assert run.output.count("checkpoint saved") == 2 and run.notices == []


@tracking
@pytest.mark.each_release
def test_usr1_to_the_batch_scripts_launcher_reaches_each_script_once_and_no_worker(slurm):
    script = slurm.lab.script(LISTENER + "    os.kill(worker, 9)")
    run = slurm.sbatch(f"exec safelaunch --nnodes 2 {script} SIGUSR2", "--nodes=2")
    run.expect("ready", count=2)
    slurm.ask("scancel", "--batch", "--signal=USR1", run.job)
    run.expect("got USR1", count=2)  # or the second may overtake it
    slurm.ask("scancel", "--batch", "--signal=USR2", run.job)
    assert run.finish() == 0
    assert run.lines.count("heard SIGUSR1 SIGUSR2 ; worker lives") == 2


@tracking
@pytest.mark.parametrize("line", ["trap : TERM; srun safelaunch", "exec safelaunch"])
@fresh_torch
@pytest.mark.each_release
def test_scancel_leaves_the_ranks_their_time(slurm, line, request):
    hold = slurm.lab.folder / "hold"
    hold.touch()
    script = slurm.lab.script(LISTENER)
    run = slurm.sbatch(
        f"{line} --nnodes 2 --event-log-handler console {script} SIGTERM", "--nodes=2"
    )
    run.expect("ready", count=2)
    slurm.ask("scancel", run.job)
    run.expect("rank reaped")
    hold.unlink()
    run.finish()
    heard = re.findall("heard (.*) ;", run.output)
    assert len(heard) == 2
    if "cgroup" in request.node.name:  # linuxproc sends one of its own to every process
        assert heard == ["SIGTERM"] * 2
    assert last_line(run).endswith("received SIGTERM; the ranks ended by themselves")


def test_ranks_that_overstay_are_killed_in_time_to_say_so(slurm):
    """Without `exec` the shell dies at once, and SLURM kills srun, which carries the output."""
    script = slurm.lab.script(LISTENER)
    # SLURM's own KillWait stays 10, which leaves a busy machine time for the verdict.
    sooner = "sed s/KillWait=10/KillWait=4/ $SLURM_CONF > conf; export SLURM_CONF=$PWD/conf"
    run = slurm.sbatch(f"{sooner}\nsafelaunch --nnodes 2 {script} never", "--nodes=2")
    run.expect("ready", count=2)
    slurm.ask("scancel", run.job)
    run.finish()
    assert "still alive after 2 s" in run.output
    assert last_line(run).endswith("ranks 0-1 had to be killed")


@pytest.mark.parametrize("slurm", ["preemption"], indirect=True)
@pytest.mark.parametrize("option", ["", "--recover --max-requeues 0"])
@pytest.mark.each_release
def test_a_preempted_job_has_the_partitions_grace_time(slurm, option):
    hold = slurm.lab.folder / "hold"
    hold.touch()
    line = f"exec safelaunch --nnodes 2 {option} {slurm.lab.script(LISTENER)} SIGTERM"
    run = slurm.sbatch(
        f"#SBATCH --no-kill\n{line}", "-N2", "-t60", "--exclusive", "--partition=cheap"
    )
    run.expect("ready", count=2)
    # Until every node has confirmed the preemption's signals, the job is SIGNALING, not RUNNING.
    slurmd = int(Path(slurm.lab.env["MINISLURM_DIR"], "node02/slurmd.pid").read_text())
    os.kill(slurmd, signal.SIGSTOP)
    try:
        preempt(slurm)
        run.expect("SLURM preempts the job; the ranks have 608 s to save")
    finally:
        os.kill(slurmd, signal.SIGCONT)
    run.expect("waiting for rank 1 on node02 to end")  # after 10 s, and KillWait allows 8
    hold.unlink()
    run.finish()
    assert run.output.count("heard SIGTERM") == 2
    assert last_line(run).endswith("received SIGTERM; the ranks ended by themselves")


SAVER = """
    import os, signal, sys
    print("allocation", count := os.environ.get("SLURM_RESTART_COUNT", "0"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
    print("ready")
    count == "0" and signal.pause()
"""


def preempt(slurm):
    slurm.ask("sbatch", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")


@pytest.mark.parametrize("slurm", ["preemption"], indirect=True)
@pytest.mark.parametrize("options", ["--recover", "--requeue --shutdown-timeout 60"])
@pytest.mark.each_release
def test_a_job_that_saves_promptly_when_preempted_is_requeued_once(slurm, options):
    options += " --on-event 'cat >>events'"
    line = f"exec safelaunch --nnodes 2 {options} {slurm.lab.script(SAVER)}"
    run = slurm.sbatch(f"#SBATCH -k\n{line}", "-N2", "--exclusive", "--partition=again")
    run.expect("ready", count=2)
    preempt(slurm)
    run.expect("allocation 1", count=2)
    assert run.finish() == 0
    assert run.lines.count("saved") == 2 and "allocation 2" not in run.lines
    assert "JobState=COMPLETED" in slurm.ask("scontrol", "show", "job", run.job)
    events = re.findall(r'"event":"(\w+)"', (slurm.lab.folder / "events").read_text())
    assert events == ["requeue", "end"]


@pytest.mark.parametrize("slurm", ["preemption"], indirect=True)
@pytest.mark.each_release
def test_a_job_without_a_step_has_the_grace_time_too(slurm):
    line = f"exec safelaunch {slurm.lab.script(SAVER)}"
    listens = "until scontrol -a show step $SLURM_JOB_ID | grep -q preemption; do sleep 1; done"
    run = slurm.sbatch(f"({listens}; echo listening) &\n{line}", "--partition=cheap")
    run.expect("ready|listening", count=2)
    preempt(slurm)
    run.finish()
    assert "saved" in run.lines and "received SIGTERM; the ranks ended by" in last_line(run)


@pytest.mark.parametrize("slurm", ["preemption"], indirect=True)
@pytest.mark.parametrize(
    ("code", "is_stopped"),
    [
        ("", False),
        ("os.environ['RANK'] == '0' and signal.signal(signal.SIGTERM, print)", False),
        ("(stop_requested := safelaunch.stop_requested)()", True),
    ],
    ids=["no handler", "not on every rank", "stop_requested"],
)
def test_a_job_without_a_step_runs_on_unless_it_can_heed_the_signal(slurm, code, is_stopped):
    script = slurm.lab.script(f"""
        import os, signal, time, safelaunch
        stop_requested = bool
        {code}
        print("ready")
        while not (stop_requested() or os.path.exists("go")):
            time.sleep(0.1)
        print("ended")
    """)
    line = f"exec safelaunch --nproc-per-node 2 {script}"
    listens = "until scontrol -a show step $SLURM_JOB_ID | grep -q preemption; do sleep 1; done"
    run = slurm.sbatch(f"({listens}; echo listening) &\n{line}", "--partition=cheap")
    run.expect("ready|listening", count=3)
    preempt(slurm)
    if not is_stopped:
        run.expect("SLURM preempts the job; it runs on, since not every rank can heed SIGTERM")
        (slurm.lab.folder / "go").touch()
    run.finish()
    assert run.lines.count("ended") == 2 and ("stopped:" in run.output) == is_stopped


@pytest.mark.parametrize("slurm", ["user's signal"], indirect=True)
@pytest.mark.each_release
def test_a_job_that_pauses_at_a_preemptions_own_signal_is_requeued_once(slurm):
    line = f"exec safelaunch --nnodes 2 --requeue {slurm.lab.script(SAVER.replace('TERM', 'USR1'))}"
    run = slurm.sbatch(line, "-N2", "--exclusive", "--partition=again", "-t60", "--signal=USR1@60")
    run.expect("ready", count=2)
    preempt(slurm)
    assert run.finish() == 0
    assert "allocation 1" in run.lines and "allocation 2" not in run.lines
    assert "JobState=COMPLETED" in slurm.ask("scontrol", "show", "job", run.job)


@pytest.mark.parametrize("slurm", ["user's signal"], indirect=True)
def test_a_job_without_a_step_gets_its_own_signal_when_preempted(slurm):
    script = slurm.lab.script("""
        trap 'echo warned; exit' USR1
        until scontrol -a show step $SLURM_JOB_ID | grep -q preemption; do sleep 1; done
        echo ready
        while :; do sleep 0.1; done
    """)
    line = f"exec safelaunch --no-python sh {script}"
    run = slurm.sbatch(line, "--partition=cheap", "--time=60", "--signal=USR1@60")
    run.expect("ready")
    preempt(slurm)
    assert run.finish() == 0 and "warned" in run.lines


@pytest.mark.parametrize("slurm", ["preemption"], indirect=True)
def test_the_time_limits_warning_does_not_cut_a_preempted_jobs_save(slurm):
    """The preemption brings the job's end within --warn-before, as the next look at SLURM shows."""
    hold = slurm.lab.folder / "hold"
    hold.touch()
    line = f"exec safelaunch --nnodes 2 --warn-before 900 {slurm.lab.script(LISTENER)} SIGTERM"
    run = slurm.sbatch(line, "-N2", "--time=60", "--exclusive", "--partition=cheap")
    run.expect("ready", count=2)
    preempt(slurm)
    run.expect("waiting for rank 1 on node02 to end", count=2)  # after 30 s, so past a look
    hold.unlink()
    run.finish()
    assert run.output.count("heard SIGTERM ;") == 2 and "USR1" not in run.output


@pytest.mark.parametrize("slurm", ["preemption"], indirect=True)
def test_the_step_that_listens_for_it_leaves_no_trace(slurm):
    script = slurm.lab.script("""
        until scontrol -a show step $SLURM_JOB_ID | grep -q preemption; do sleep 1; done
        timeout 60 srun --input=none echo own step
        scancel --signal=USR1 $SLURM_JOB_ID
        read -r line; echo "$line"
    """)
    run = slurm.sbatch(f"echo input | safelaunch --no-python sh {script}")
    assert (run.finish(), run.lines[1:]) == (0, ["own step", "input"])


def test_a_lost_node_that_none_can_replace_ends_the_job_in_spite_of_restarts(slurm):
    script = slurm.lab.script("""
        import os, psutil, signal
        if os.environ["RANK"] == "1":
            psutil.Process(os.getppid()).parent().kill()  # the agent
        signal.pause()
    """)
    slurm.lab.env["TMPDIR"] = "/dev/shm"  # each node's own; SLURM kills the guard as well
    run = slurm.sbatch(f"exec safelaunch --nnodes 2 --max-restarts 3 {script}", "--nodes=2")
    assert run.finish() == 1
    (verdict,) = run.notices
    assert verdict.startswith("safelaunch: root cause: node02: the agent ")
    assert "no other can join this job" in run.output


def test_ctrl_c_in_salloc_gives_one_line_and_a_second_kills(slurm):
    script = slurm.lab.script("""
        import signal, time
        signal.signal(signal.SIGINT, lambda *_: print("not now"))
        print("ready")
        while True:
            time.sleep(0.1)
    """)
    shell = f"echo launcher $$; exec safelaunch --nnodes 2 --shutdown-timeout 600 {script}"
    run = slurm.login("salloc", "-N2", "sh", "-c", shell)
    for expected in ("(?m)^ready", "not now"):  # salloc has that word too
        run.expect(expected, count=2)
        os.kill(int(run.expect(r"launcher (\d+)")[0]), signal.SIGINT)
    assert run.finish() == 130
    assert len(run.notices) == 1
