"""`safelaunch-ctl`. Other tests' jobs share the machine, so each test names its own."""

import json
import os
import re
import signal

import pytest

from harness import CASES, CTL, assert_quiet, fresh_torch, without_torch

pytestmark = without_torch

UNTIL_GO = """
    import os, signal, time
    signal.signal(signal.SIGUSR2, lambda *_: print("got USR2"))
    print("ready after", os.environ["TORCHELASTIC_RESTART_COUNT"])
    while not os.path.exists("go"):
        time.sleep(0.1)  # PLACE
"""


def ctl(lab, *arguments, code=0):
    run = lab.command(CTL, *arguments)
    assert run.finish() == code
    return run.output


def start(lab, script, *options, **streams):
    job = lab.nodes(*options, script, **streams)
    for run in job:
        run.expect("ready")
    (name,) = re.findall(rf"(\w+) \(pid .*{script}", ctl(lab, "list"))
    return job, name


@fresh_torch
@pytest.mark.long
def test_status_points_out_a_rank_that_is_30_percent_slower(lab):
    script = lab.torch_script("""
        import safelaunch
        stop, step = torch.zeros(1), 0
        while not stop:
            time.sleep(0.26 if rank == 2 else 0.2)
            stop += os.path.exists("go")
            dist.all_reduce(stop)
            safelaunch.heartbeat(step := step + 1)
            if step == 1:
                print("ready")
    """)
    job, name = start(lab, script, "--nproc-per-node=2", "--preload=torch")
    status = json.loads(ctl(lab, "status", name, "--json"))
    ranks = [rank for node in status["nodes"] for rank in node["ranks"]]
    assert (status["phase"], status["attempt"], status["straggler"]) == ("running", 0, 2)
    assert [(rank["rank"], rank["state"]) for rank in ranks] == [(n, "running") for n in range(4)]
    for rank in ranks:
        assert rank["collectives_per_second"] > 0 and rank["step"] and rank["memory_bytes"] > 10**7
    text = ctl(lab, "status", name)
    assert "straggler: rank 2 on" in text and "\x1b" not in text
    (lab.folder / "go").touch()
    assert job.finish() == [0, 0]
    assert_quiet(job)


@fresh_torch
def test_status_and_stacks_of_a_hung_job(lab):
    script = lab.torch_script("print('ready'); time.sleep(600 * rank); dist.barrier()")
    job, name = start(lab, script, "--preload=torch")
    watch = lab.command(CTL, "status", name, "--watch")
    watch.expect("rank 0 on .*waits for rank 1 in barrier")
    stacks = ctl(lab, "stacks", name)
    assert "  rank 0:" in stacks and "  rank 1:" in stacks and "in barrier" in stacks
    assert "stopping" in ctl(lab, "stop", name)
    assert job.finish() == [143, 143] and watch.finish() == 0
    assert "stopped: HOST: safelaunch-ctl sent SIGTERM" in job.verdict


def test_stacks_names_the_ranks_of_a_node_that_does_not_answer(lab):
    script = lab.script("import os; os.write(1, b'ready after 0\\n'); os.read(0, 1)")
    source, sink = os.pipe()
    job, name = start(lab, script, "--nproc-per-node=2", stdin=source)
    job[0].expect("ready", count=2)
    job[1].signal(signal.SIGSTOP)
    stacks = ctl(lab, "stacks", name)
    job[1].signal(signal.SIGCONT)
    assert "  ranks 0-1:" in stacks and "no answer from ranks 2-3 on" in stacks
    os.close(source)
    os.close(sink)
    assert job.finish() == [0, 0]


@pytest.mark.quick
def test_signal_and_restart_reach_the_whole_job(lab):
    job, name = start(lab, lab.script(UNTIL_GO))
    ctl(lab, "signal", "usr2", name)
    for run in job:
        run.expect("got USR2")
    ctl(lab, "restart", name)
    for run in job:
        run.expect("ready after 0", count=2)
    (lab.folder / "go").touch()
    assert job.finish() == [0, 0]
    assert job.output.count("got USR2") == 2


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["status", "deadbeefdeadbeef"], 3, "you have no job"),
        (["signal", "NOPE"], 1, "there is no signal"),
        (["report", "missing.json"], 1, "cannot read"),
        (["report", __file__], 1, "is no report"),
    ],
)
def test_bad_input(lab, arguments, code, words):
    (line,) = ctl(lab, *arguments, code=code).splitlines()
    assert words in line


def test_completion_in_bash(lab):
    typed = {"COMP_WORDS": "safelaunch-ctl sta", "COMP_CWORD": "1"}
    run = lab.command(CTL, env=typed | {"_SAFELAUNCH_CTL_COMPLETE": "complete_bash"})
    assert (run.finish(), sorted(run.lines)) == (0, ["stacks", "status"])


@fresh_torch
def test_a_report_is_shown_and_traced(lab):
    script = lab.torch_script("dist.all_reduce(torch.ones(1))")
    job = lab.nodes("--report=r.json", "--preload=torch", script)
    assert job.finish() == [0, 0]
    text = ctl(lab, "report", "r.json", "--trace", "trace.json")
    assert "ranks 0-1: each exited with code 0" in text and text.endswith(
        "succeeded, exit code 0\n"
    )
    events = json.loads((lab.folder / "trace.json").read_text())["traceEvents"]
    spans = [each["name"] for each in events if each["ph"] == "X" and each["tid"] == 1]
    assert spans == [
        "start",
        "init",
        "training",
        "threads and exit handlers",
        "barrier",
        "destroy",
        "exit",
    ]


@pytest.mark.quick
def test_a_report_of_format_one_still_opens(lab):
    text = ctl(lab, "report", CASES / "report-format-1.json")
    assert "root cause: rank 1 on node02: never arrived at all_reduce #4" in text
    assert "last stacks" in text and "time.sleep(600)" in text
