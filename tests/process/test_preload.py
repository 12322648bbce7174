"""`--preload`. The tests of the ending and of the bootstrap run with it too."""

import os
import re
import signal

import psutil
import pytest

from harness import CASES, is_running

DRAWS = """
    import random, numpy, torch
    print("draws", random.random(), numpy.random.rand(), torch.rand(1).item())
"""


@pytest.mark.parametrize(("seeded", "streams"), [(False, 3), (True, 1)], ids=["unseeded", "seeded"])
def test_random_streams_are_as_on_fresh_ranks(lab, seeded, streams):
    seeds = "random.seed(1); numpy.random.seed(1); torch.manual_seed(1)" * seeded
    lab.script(f"import random, numpy.random, torch; {seeds}", "common.py")
    run = lab.launch("--nproc-per-node=3", "--preload=common", lab.script(DRAWS))
    assert run.finish() == 0
    columns = zip(*(line.split()[1:] for line in run.lines), strict=True)
    assert [len(set(column)) for column in columns] == [streams] * 3


def test_modules_are_imported_once_and_restarts_reuse_them(lab):
    lab.script("import os; print('importing with', os.environ['OMP_NUM_THREADS'])", "common.py")
    job = lab.nodes(
        "--nproc-per-node=2",
        "--preload=common,torch",
        "--max-restarts=1",
        lab.script((CASES / "restart_once.py").read_text()),
    )
    assert job.finish() == [0, 0]
    assert [run.lines.count("importing with 1") for run in job] == [1, 1]
    assert "restart 1 of 1" in job[0].output


@pytest.mark.quick
def test_each_fork_has_its_own_arguments_logs_and_exit_handlers(lab):
    lab.script(
        "import atexit, os; atexit.register(lambda: print('bye', os.environ['RANK']))", "common.py"
    )
    script = lab.script("""
        import os, sys
        print(sys.argv[1], os.getsid(0) == os.getpid(), sys.stdout.isatty())
    """)
    run = lab.launch(
        "--nproc-per-node=2",
        "--preload=common",
        "-r1",
        "--log-dir=logs",
        script,
        "shard${local_rank}",
    )
    assert run.finish() == 0
    logs = sorted(each.read_text() for each in lab.folder.glob("logs/*/*/*/stdout.log"))
    assert logs == ["shard0 True False\nbye 0\n", "shard1 True False\nbye 1\n"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import threading; threading.Timer(600, print).start()", r"starts threads \(Thread-1\)"),
        ("import zmq; socket = zmq.Context().socket(zmq.PULL)", r"starts threads \(ZMQbg"),
        ("import os; os.environ['RANK']", "KeyError.*RANK and its kin are not yet set"),
        ("import nowhere", "No module named 'nowhere'"),
        ("import os; os.abort()", "killed by SIGABRT"),
    ],
    ids=["thread", "native thread", "variable", "missing", "crash"],
)
def test_what_cannot_be_forked_is_refused(lab, source, words):
    lab.script(source, "common.py")
    job = lab.nodes("--preload=common", lab.script("print('ran')"))
    assert job.finish() == [2, 2]
    assert (
        re.search(f"error: HOST: --preload: .*{words}", job.verdict) and "ran\n" not in job.output
    )


def test_a_signal_does_not_wait_for_a_slow_import(lab):
    lab.script("import time; print('importing'); time.sleep(600)", "common.py")
    job = lab.nodes("--preload=common", "--event-log-handler=console", lab.script(""))
    job[0].expect("node joined", count=2)
    job[1].signal(signal.SIGINT)
    assert job.finish() == [130, 130]


def test_a_killed_agent_leaves_no_fork_behind(lab):
    script = lab.script("import os, time; print('ready', os.getpid()); time.sleep(600)")
    run = lab.launch("--preload=torch", script)
    (pid,) = run.expect(r"ready (\d+)")
    assert psutil.Process(int(pid)).parent().ppid() == run.process.pid
    os.kill(run.process.pid, signal.SIGKILL)
    run.finish()
    assert not is_running(pid)


def test_an_import_that_hangs_is_subject_to_the_hang_timeout(lab):
    lab.script("import time; time.sleep(600)", "common.py")
    run = lab.launch("--preload=common", "--hang-timeout=2", lab.script(""))
    assert run.finish() == 1
    assert "made no progress" in run.notices[-1]


def test_a_fork_has_nothing_of_ours_left_to_import(lab):
    """It would be paid again at each restart."""
    lab.script("import sys\nloaded = set(sys.modules)", "early.py")
    script = lab.script("""
        import early, sys
        print([name for name in sys.modules.keys() - early.loaded if "safelaunch" in name])
    """)
    run = lab.launch("--preload=early", script)
    assert run.finish() == 0 and run.lines == ["[]"]
