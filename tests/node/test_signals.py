"""Signals that are passed on, and `stop_requested()`."""

import os
import re
import signal
import sys

import pytest

from harness import CASES, free_port, fresh_torch, without_torch

pytestmark = without_torch

COUNTER = """
    import os, signal, time
    heard = []
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: (heard.append(number), print("got", flush=True)))
    child = os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "600")
    print("ready", flush=True)
    while signal.SIGUSR2 not in heard:
        time.sleep(0.05)
    print("heard", len(heard), "child", "died" if os.waitpid(child, os.WNOHANG)[0] else "lives")
    os.kill(child, 9)
"""
STEPPER = """
    import os, random, time, safelaunch
    step = 0
    while not safelaunch.stop_requested():
        step += 1
        if step == 5:
            print("ready")
        time.sleep(random.random() * 0.01 * (1 + int(os.environ["RANK"])))
    print("stopped at", step, safelaunch.stop_requested())
"""


@pytest.mark.parametrize("targets", [[0], [1], [0, 1]], ids=["head", "other", "all"])
@pytest.mark.parametrize("wrapped", [False, True], ids=["python", "beneath a shell"])
def test_usr1_reaches_every_script_once(lab, targets, wrapped):
    script = lab.script(COUNTER)
    command = (
        ["--no-python", "sh", "-c", f"{sys.executable} -u {script}; exit"] if wrapped else [script]
    )
    job = lab.nodes("--nproc-per-node=2", *command)
    for run in job:
        run.expect("ready", count=2)
    for number, count in ((signal.SIGUSR1, 2), (signal.SIGUSR2, 4)):
        for target in targets:
            job[target].signal(number)
        for run in job:
            run.expect("got", count)
    assert job.finish() == [0, 0]
    assert len(re.findall("heard 2 child lives", job.output)) == 4


@fresh_torch
def test_a_listed_usr1_stops_the_job(lab):
    job = lab.nodes("--signals-to-handle=SIGTERM,SIGUSR1", CASES / "save_on_signal.py", 0)
    for run in job:
        run.expect("MARK training")
    job[1].signal(signal.SIGUSR1)
    assert job.finish() == [138, 138]
    assert job.output.count("checkpoint saved") == 2
    assert job.verdict.endswith("the ranks ended by themselves")


LATE_TERM = """
    import signal, time
    class Last:
        def __del__(self, send=signal.raise_signal):
            send(15)
    last, heard, left_open = Last(), [], open("result", "w")
    signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
    print("ready")
    while not heard:
        time.sleep(0.05)
    left_open.write("saved")
"""


def test_a_second_term_that_comes_as_python_finalises_costs_no_open_file(lab):
    run = lab.launch(lab.script(LATE_TERM))
    run.expect("ready")
    run.signal(signal.SIGTERM)
    assert run.finish() == 143 and run.notices[-1].endswith("the ranks ended by themselves")
    assert (lab.folder / "result").read_text() == "saved"


def test_a_death_as_python_finalises_is_told_from_a_missed_save(lab):
    run = lab.launch(lab.script(LATE_TERM + "    signal.signal(15, signal.SIG_DFL)"))
    run.expect("ready")
    run.signal(signal.SIGTERM)
    assert run.finish() == 143
    assert run.notices[-1].endswith("rank 0 died of the signal after the script had ended")


def test_a_script_that_outlives_its_shell_and_its_time_is_said_to_be_killed(lab):
    script = lab.script("""
        import signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("ready")
        while True:
            signal.pause()
    """)
    shell = f"{sys.executable} -u {script}; exit"
    run = lab.launch("--shutdown-timeout=1", "--no-python", "sh", "-c", shell)
    run.expect("ready")
    run.signal(signal.SIGTERM)
    assert run.finish() == 143
    assert run.notices[-1].endswith("rank 0 had to be killed")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGUSR1, 0), (signal.SIGTERM, 143)])
@pytest.mark.quick
def test_stop_requested_turns_true_on_the_same_call_for_ranks_far_apart(lab, number, code):
    job = lab.nodes("--nproc-per-node=2", lab.script(STEPPER))
    for run in job:
        run.expect("ready", count=2)
    job[1].signal(number)
    assert job.finish() == [code, code]
    steps = re.findall(r"stopped at (\d+) True", job.output)
    assert len(steps) == 4 and len(set(steps)) == 1


def test_usr1_straight_to_one_rank_stops_them_all(lab):
    kick = "\n    import os, safelaunch\n    if os.environ['RANK'] == '1': os.kill(os.getpid(), 10)"
    job = lab.nodes(lab.script(kick + STEPPER))
    assert job.finish() == [0, 0]
    assert len(set(re.findall(r"stopped at (\d+) True", job.output))) == 1


def test_a_rank_that_has_not_yet_asked_stops_at_the_same_call(lab):
    gate = lab.gate()
    late = f"""
    import os, safelaunch
    if os.environ["RANK"] == "1":
        print("late")
        open("{gate}").read()"""
    job = lab.nodes(lab.script(late + STEPPER))
    job[0].expect("ready")
    job[1].expect("late")
    job[0].signal(signal.SIGUSR1)
    (step,) = job[0].expect(r"stopped at (\d+)")
    gate.write_text("")
    assert job.finish() == [0, 0]
    assert f"stopped at {step} True" in job[1].output


@pytest.mark.parametrize("phase", ["alone as the head", "looking for the head", "running"])
def test_ctrl_c_gives_one_line(lab, phase):
    place = {
        "alone as the head": ["--nnodes=2", f"--master-port={free_port()}"],
        "looking for the head": ["--nnodes=2", f"--master-port={free_port()}", "--node-rank=1"],
        "running": ["--nnodes=3", "--local-cluster"],
    }[phase]
    run = lab.launch(*place, "--no-python", "sh", "-c", "echo ready; exec sleep 600")
    run.expect("ready", count=3) if phase == "running" else run.expect("waiting for")
    before = len(run.notices)
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.finish() == 130
    assert len(run.notices) == before + 1 and "stopped" in run.notices[-1]


def test_nohup_is_respected(lab):
    gate = lab.gate()
    run = lab.launch(
        "--no-python",
        "sh",
        "-c",
        f"echo ready; cat {gate}",
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
    )
    run.expect("ready")
    run.signal(signal.SIGHUP)
    gate.write_text("")
    assert run.finish() == 0
