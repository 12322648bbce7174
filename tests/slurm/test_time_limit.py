"""`--warn-before` and `--requeue`."""

import json
import re
import shutil
import sys

import pytest
from recovering import HEADING, history

from harness import ROOT, fresh_torch, without_torch

pytestmark = without_torch

UNTIL_STOP = """
    import os, sys, time, safelaunch
    print("ready", os.environ.get("SLURM_RESTART_COUNT", 0))
    while not safelaunch.stop_requested():
        time.sleep(0.1)
    sys.exit(int(sys.argv[1]))
"""
DEAF = """
    import os, time, safelaunch
    print("ready")
    while not os.path.exists("go"):
        time.sleep(0.1)
"""
LAUNCH = "safelaunch --nnodes 2 --warn-before 60 --requeue"


def set_limit(slurm, job, minutes):
    slurm.ask("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")


@fresh_torch
def test_the_example_goes_through_two_requeues_to_the_weights_of_an_unbroken_run(slurm):
    lab = slurm.lab
    shutil.copy(ROOT / "examples/resumable.py", lab.folder)
    steps = lab.script("--steps=1000000000", "steps")
    run = slurm.submit(ROOT / "examples/resumable.sbatch", "@steps")
    for count in (1, 2):
        run.expect("starting at step", count)
        set_limit(slurm, run.job, 2)
        reached = int(run.expect(r"saved at step (\d+)", count)[-1])
        set_limit(slurm, run.job, 60)
        if count == 2:
            steps.write_text(f"--steps={reached + 20}")
    assert run.finish() == 0
    assert run.output.count("safelaunch: requeueing job") == 2
    assert re.findall(r"starting at step (\d+)", run.output)[-1] == str(reached)

    unbroken = lab.launch(
        "--nproc-per-node=2", "resumable.py", "@steps", "--checkpoint=unbroken.pt"
    )
    assert unbroken.finish() == 0
    compare = lab.script("""
        import torch
        a, b = (torch.load(each, weights_only=True) for each in ("resumable.pt", "unbroken.pt"))
        assert a["step"] == b["step"]
        torch.testing.assert_close(a["weights"], b["weights"], rtol=0, atol=0)
    """)
    assert lab.command(sys.executable, compare).finish() == 0


@pytest.mark.each_release
def test_only_the_warned_task_of_an_array_is_requeued_and_only_so_often(slurm):
    script = slurm.lab.script(UNTIL_STOP)
    other = '[ "$SLURM_ARRAY_TASK_ID" = 0 ] && echo other task && exit'
    body = f"{other}\nsrun {LAUNCH} --max-requeues 1 {script} 0"
    run = slurm.sbatch(body, "--nodes=2", "--array=0-1")
    for restarts in (0, 1):
        run.expect(f"ready {restarts}", count=2)
        slurm.ask("scancel", "--signal=USR1", f"{run.job}_1")
    assert run.finish() == 96
    assert run.output.count("other task") == 1
    assert run.notices[-1].endswith("not requeued, since --max-requeues is 1")


@pytest.mark.parametrize("end", ["finished", "failed", "cancelled"])
def test_what_is_not_requeued_even_after_a_warning(slurm, end):
    script = slurm.lab.script(UNTIL_STOP if end == "failed" else DEAF)
    line = f"{LAUNCH} --warn-before 600 {script} 3"
    run = slurm.sbatch(line, "--nodes=2", "--time=60")
    run.expect("ready", count=2)
    set_limit(slurm, run.job, 10)
    run.expect("sending SIGUSR1")
    if end == "cancelled":
        slurm.ask("scancel", run.job)
    (slurm.lab.folder / "go").touch()
    assert run.finish() == {"failed": 3}.get(end, 0)
    assert "requeueing" not in run.output and "Restarts=0" in slurm.ask(
        "scontrol", "show", "job", run.job
    )


@pytest.mark.each_release
def test_the_warning_follows_our_own_clock_to_a_handler(slurm):
    script = slurm.lab.script("""
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        print("got", signal.sigwait([signal.SIGUSR1]).name)
    """)
    run = slurm.sbatch(f"safelaunch --nnodes 2 --warn-before 108 {script}", "--nodes=2", "--time=2")
    assert run.finish() == 0
    assert run.lines.count("got SIGUSR1") == 2
    assert 0 < int(re.search(r"ends in (\d+) s", run.output)[1]) <= 109


def test_a_controller_that_does_not_answer_does_not_hold_the_warning_up(slurm):
    if slurm.release == "22.05":
        pytest.skip("its jobs know their end only from the controller")
    slurm.lab.script("#!/bin/sh\nexec sleep 600\n", "stuck/scontrol").chmod(0o755)
    script = slurm.lab.script(UNTIL_STOP)
    line = f"PATH=$PWD/stuck:$PATH safelaunch --nnodes 2 --warn-before 600 {script} 0"
    run = slurm.sbatch(line, "--nodes=2", "--time=5")
    assert run.finish() == 0
    assert "less time left" in run.notices[0]  # so before the first question was given up
    assert "sending SIGUSR1" in run.output


PERIODIC = """
    import os, pathlib, time
    requeues = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if os.environ["RANK"] == "0" and requeues < {saves}:
        pathlib.Path("model.pt").write_text(str(requeues))
    print("allocation", requeues)
    time.sleep(600 * (requeues < 2))
"""
SOON = "--warn-before 110 --shutdown-timeout 85 --on-event 'cat >>events'"  # it stops after 20 s


def events(slurm):
    return [json.loads(each) for each in (slurm.lab.folder / "events").read_text().splitlines()]


@pytest.mark.parametrize("option", ["--requeue", "--recover"])
def test_a_script_with_no_handler_outlasts_two_limits(slurm, option):
    script = slurm.lab.script(PERIODIC.format(saves=2))
    run = slurm.sbatch(
        f"{HEADING}\nexec safelaunch --nnodes 2 {option} {SOON} {script}", "-N2", "-t2"
    )
    assert run.finish() == 0
    assert run.output.count("stopping the ranks before the time limit") == 2
    assert "root cause" not in run.output
    assert [each["event"] for each in events(slurm)] == ["requeue", "requeue", "end"]
    page = history(slurm, run)
    assert "succeeded, after 3 attempts in 3 allocations" in page and "lost work" in page
    assert page.count("requeued: the time limit was near") == 2


def test_one_that_saves_nothing_in_an_allocation_is_told_so(slurm):
    script = slurm.lab.script(PERIODIC.format(saves=1))
    run = slurm.sbatch(f"exec safelaunch --nnodes 2 --requeue {SOON} {script}", "-N2", "-t2")
    assert run.finish() == 96
    assert run.output.count("requeueing job") == 1
    assert "not requeued, since it has made no progress in this whole allocation" in run.output


def test_the_chosen_signal_waits_for_its_handler(slurm):
    script = slurm.lab.script("""
        import os, signal, sys, time
        while not os.path.exists("go"):
            time.sleep(0.1)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        time.sleep(600)
    """)
    options = "--warn-before 295 --warn-signal term --requeue --max-requeues 0"
    run = slurm.sbatch(f"exec safelaunch --nnodes 2 {options} {script}", "-N2", "-t5")
    run.expect("sending SIGTERM")
    (slurm.lab.folder / "go").touch()
    assert run.finish() == 96
    assert run.lines.count("saved") == 2 and "has ended after the warning" in run.output


def test_a_chosen_signal_without_a_time_gets_one_warning(slurm):
    run = slurm.sbatch("exec safelaunch --nnodes 2 --warn-signal USR2 --no-python true", "-N2")
    assert run.finish() == 0
    assert run.notices == ["safelaunch: warning: --warn-signal has no effect without --warn-before"]


@pytest.mark.each_release
@pytest.mark.parametrize(
    "line", ["exec safelaunch", "exec safelaunch --recover", "srun safelaunch"]
)
def test_anothers_requeue_is_no_end(slurm, line):
    script = slurm.lab.script(PERIODIC.format(saves=0).replace("< 2", "< 1"))
    body = f"{HEADING}\ntrap : TERM\n{line} --nnodes 2 --on-event 'cat >>events' {script}"
    run = slurm.sbatch(body, "-N2")
    run.expect("allocation 0", 2)
    slurm.ask("scontrol", "requeue", run.job)
    assert run.finish() == 0
    assert [each["event"] for each in events(slurm)] == ["requeue", "end"]
    assert "requeued: the script, a user or SLURM has asked for it" in history(slurm, run)
