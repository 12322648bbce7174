"""`--preload`. The tests of the ending and of the bootstrap run with it too."""

import os
import re
import signal

import psutil
import pytest

from harness import CASES, free_port, is_running, without_torch

DRAWS = """
    import random, numpy, torch
    from common import python, modern, legacy, torchs
    print("draws", random.random(), numpy.random.rand(), torch.rand(1).item(), end=" ")
    print(python.random(), modern.random(), modern.spawn(1)[0].random(), legacy.rand(), end=" ")
    print(torch.rand(1, generator=torchs).item())
"""
RESTARTS = """
    import os, pathlib, common
    print("sees", common.VALUE)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        {}
        exit(1)
"""


@pytest.mark.parametrize(("seeded", "streams"), [(False, 3), (True, 1)], ids=["unseeded", "seeded"])
def test_random_streams_are_as_on_fresh_ranks(lab, seeded, streams):
    seed = "1" * seeded
    common = f"""
        import random, numpy.random, torch
        {"random.seed(1); numpy.random.seed(1); torch.manual_seed(1)" * seeded}
        python, torchs = random.Random({seed}), torch.Generator()
        modern, legacy = numpy.random.default_rng({seed}), numpy.random.RandomState({seed})
        TABLE = numpy.random.RandomState(7).rand(3), random.Random(7).random()
    """
    lab.script(common, "common.py")
    run = lab.launch("--nproc-per-node=3", "--preload=common", lab.script(DRAWS))
    assert run.finish() == 0 and run.notices == []
    columns = zip(*(line.split()[1:] for line in run.lines), strict=True)
    # torch gives every new generator the same seed.
    assert [len(set(column)) for column in columns] == [streams] * 7 + [1]


@without_torch
def test_each_rank_and_attempt_reads_all_of_a_file_that_the_import_has_opened(lab):
    (lab.folder / "data").write_text("header\n" + "sample\n" * 400_000)
    common = """
        import logging, tempfile
        with tempfile.TemporaryDirectory():
            logging.warning("importing")
        DATA = open("data")
        DATA.readline()
    """
    lab.script(common, "site-packages/common.py")
    lab.env["PYTHONPATH"] += f":{lab.folder}/site-packages"
    script = lab.script("""
        import os, common
        print(sum(1 for line in common.DATA))
        open("gate", "rw"[int(os.environ["RANK"])]).close()
        exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """)
    lab.gate()
    run = lab.launch("--nproc-per-node=2", "--max-restarts=1", "--preload=common", script)
    assert run.finish() == 0
    assert [line for line in run.lines if line.isdigit()] == ["400000"] * 4
    assert "--preload" not in run.output


@without_torch
@pytest.mark.parametrize(
    ("source", "change", "named"),
    [
        ("VALUE = 1", "pathlib.Path('common.py').write_text('VALUE = 2  ')", "common.py"),
        ("VALUE = open('step').read()", "pathlib.Path('step').write_text('2')", "step"),
        ("import os; VALUE = 1 + os.path.exists('saved')", "os.mkdir('saved')", "py:1"),
        ("import glob; VALUE = len(glob.glob('step*'))", "os.mkdir('step2')", "py:1"),
        ("import os; VALUE = 1 + os.path.exists('ran'); open('ran', 'w').close()", "pass", "py:1"),
        (
            "import os; VALUE = 1 + os.path.realpath('link').endswith('step2')",
            "os.symlink('step2', 'link')",
            "common.py:1",
        ),
        (
            "import sqlite3; base = sqlite3.connect('base')\n"
            "VALUE = 1 + base.execute('pragma user_version').fetchone()[0]; base.close()",
            "common.sqlite3.connect('base').execute('pragma user_version = 1')",
            "common.py:1",
        ),
        (
            "try: from saved import VALUE\nexcept ImportError: VALUE = 1",
            "pathlib.Path('saved.py').write_text('VALUE = 2')",
            "common.py:1",
        ),
        (
            "import os\ndef __getattr__(name): return len(os.path.realpath('link').split('step'))\n"
            "from common import COUNT as VALUE",
            "os.symlink('step2', 'link')",
            "common.py:2",
        ),
        (
            "import os; VALUE = 1 + int(os.getenv('TORCHELASTIC_RESTART_COUNT', 0))",
            "pass",
            "TORCHELASTIC_RESTART_COUNT",
        ),
    ],
    ids=[
        *("source", "file", "absent file", "listing", "its own mark", "link", "compiled code"),
        *("absent module", "no call in sight", "variable"),
    ],
)
def test_a_restart_sees_what_has_changed_since_the_import(lab, source, change, named):
    lab.script(source, "common.py")
    (lab.folder / "step").write_text("1")
    run = lab.launch("--max-restarts=1", "--preload=common", lab.script(RESTARTS.format(change)))
    assert run.finish() == 0
    assert run.expect(r"sees (\d)") == ["1", "2"]
    run.expect(f"warning: the ranks on .* start without --preload, since .*{named}")


@without_torch
def test_a_restart_forks_from_a_module_that_only_imports_and_defines(lab):
    common = """
        import os
        VALUE = 1
        class Model(dict):
            def load(self):
                return os.listdir()
        if __name__ == "__main__":
            Model().load()
    """
    lab.script(common, "common.py")
    run = lab.launch("--max-restarts=1", "--preload=common", lab.script(RESTARTS.format("pass")))
    assert run.finish() == 0 and "--preload" not in run.output


@without_torch
def test_a_node_that_joins_later_sees_what_the_job_has_done_since_its_import(lab):
    common = "import os; VALUE = os.path.realpath('link').endswith('saved'); print('imported')"
    lab.script(common, "common.py")
    script = lab.script("""
        import common, signal
        print("sees", common.VALUE)
        common.VALUE or signal.pause()
    """)
    meeting = "--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    options = *meeting, "--max-restarts=1", "--preload=common"
    late = lab.launch(*options, "--rdzv-conf=is_host=0", "--rdzv-id=job", script)
    late.expect("imported")
    late.signal(signal.SIGSTOP)
    head = lab.launch(
        *options, "--rdzv-conf=is_host=1,last_call_timeout=0", "--rdzv-id=job", script
    )
    head.expect("sees False")
    (lab.folder / "link").symlink_to("saved")
    late.signal(signal.SIGCONT)
    assert late.expect(r"sees (\w+)") == ["True"]
    assert [head.finish(), late.finish()] == [0, 0]


@without_torch
@pytest.mark.parametrize(
    ("value", "names"),
    [
        ("tempfile.mktemp()", 2),
        ("tempfile.NamedTemporaryFile().name", 2),
        ("lib.rng.getrandbits(64)", 2),
        ("tempfile.gettempdir()", 1),
    ],
)
def test_what_a_library_draws_for_a_module_is_each_ranks_own(lab, value, names):
    library = lab.script("import random; rng = random.Random()", "site-packages/lib.py")
    lab.env["PYTHONPATH"] += f":{library.parent}"
    lab.script(f"import lib, tempfile; VALUE = {value}", "common.py")
    script = lab.script("import common; print('sees', common.VALUE)")
    run = lab.launch("--nproc-per-node=2", "--preload=common", script)
    assert run.finish() == 0
    assert len(set(run.expect("sees (.*)", count=2))) == names
    assert len(run.notices) == names - 1


@without_torch
def test_a_restart_has_the_folder_that_the_import_makes_and_an_exit_handler_removes(lab):
    common = "import atexit, os; os.makedirs('scratch', 0o700, True); VALUE = 1\n"
    lab.script(common + "atexit.register(os.rmdir, 'scratch')", "site-packages/common.py")
    lab.env["PYTHONPATH"] += f":{lab.folder}/site-packages"
    script = lab.script(RESTARTS.format("pass") + "    os.stat('scratch')")
    assert lab.launch("--max-restarts=1", "--preload=common", script).finish() == 0


@without_torch
@pytest.mark.parametrize(
    ("common", "script", "forks"),
    [
        ("import sys; VALUE = sys.argv[1]", "import common", False),
        (
            "import os; VALUE = os.getenv('N')",
            "import os; os.environ['N'] = N; import common",
            False,
        ),
        ("import os; VALUE = os.getenv('N')", "import settings, common", False),
        ("VALUE = 0", "import common, os; os.environ['N'] = common.VALUE = N", True),
        ("import psutil; VALUE = getattr(psutil, 'N', '')", "import common", False),
        (
            "import os; os.environ['ROLE_NAME'] = 'own'",
            "import common, os; common.VALUE = os.environ['ROLE_NAME'].replace('own', N)",
            True,
        ),
    ],
    ids=["argument", "set before", "set by a module", "set after", "shadowed", "set at import"],
)
def test_a_rank_gets_what_its_own_import_would_give(lab, common, script, forks):
    own_number = "import sys; N = sys.argv[1]\n"
    lab.script(common, "common.py")
    lab.script(own_number + "import os; os.environ.setdefault('N', N)", "settings.py")
    if "psutil" in common:
        lab.script(own_number, "psutil.py")
    script = lab.script(f"{own_number}{script}\nprint('sees', common.VALUE)")
    run = lab.launch("--nproc-per-node=2", "--preload=common", script, "${local_rank}")
    assert run.finish() == 0
    assert sorted(run.expect("sees (.*)")) == ["0", "1"]
    assert len(run.notices) == (0 if forks else 1)


@without_torch
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import tempfile; F = tempfile.TemporaryDirectory()", "makes the temporary /"),
        ("import tempfile; F = tempfile.mkdtemp()", "makes the temporary /"),
        ("F = open('log', 'w')", "keeps /.*/log open"),
        ("import fcntl; fcntl.flock(F := open(__file__), fcntl.LOCK_SH)", "keeps .*common.py open"),
        ("import os; F = os.pipe()", "keeps a pipe open"),
        ("import socket; F = socket.socket()", "keeps a socket open"),
        ("import mmap; F = mmap.mmap(-1, 4096)", "maps shared memory"),
        ("import signal; signal.alarm(600)", "sets a timer"),
        ("import os; os.spawnlp(os.P_NOWAIT, 'sleep', 'sleep', '600')", "starts a process"),
        ("import os; rank = int(os.getenv('RANK', 0)); open('ran', 'w')", "reads RANK at .*py:1"),
        ("import os; ALL = dict(os.environ)", "reads all variables"),
        ("import os, wave; NAME = f'log{os.getpid()}'", "reads its process id"),
        ("import random, time; random.seed(time.time())", "reads the clock"),
        ("import datetime; NAME = str(datetime.datetime.now())", "reads the clock"),
        ("import uuid; NAME = uuid.uuid4()", "draws random numbers"),
        ("import random; SEED = random.random(); random.seed(1)", "draws random numbers"),
        ("import random; SEED = random.Random().random()", "draws random numbers"),
        ("import numpy; SEED = numpy.random.default_rng().random()", "draws random numbers"),
        ("import numpy; SEED = numpy.random.rand(); numpy.random.seed(1)", "draws random numbers"),
    ],
)
def test_an_import_that_ranks_cannot_share_is_refused(lab, source, words):
    lab.script(source, "common.py")
    run = lab.launch("--preload=json,common", lab.script("open('ran', 'w')"))
    assert run.finish() == 2 and not (lab.folder / "ran").exists()
    assert re.search(f"--preload: importing common {words}.*leave it out", run.notices[-1])


@without_torch
@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("rng = random.Random(); rng.random(); SESSION = uuid.uuid4(), dict(os.environ)", 0),
        ("rng = random.Random(); child = subprocess.Popen(['sleep', '600'])", 2),
        ("rng = random.Random(); rank = os.environ.get('LOCAL_RANK')", 2),
    ],
    ids=["names a session", "keeps a child", "reads the rank"],
)
def test_an_installed_library(lab, source, code):
    library = lab.script(f"import os, random, subprocess, uuid; {source}", "site-packages/lib.py")
    lab.env["PYTHONPATH"] += f":{library.parent}"
    script = lab.script("import lib; print('draws', lib.rng.random())")
    run = lab.launch("--nproc-per-node=2", "--preload=lib", script, env={"RANK": "inherited"})
    assert run.finish() == code
    assert len(set(re.findall("draws (.*)", run.output))) == (0 if code else 2)


@pytest.mark.long
@pytest.mark.parametrize("source", ["W = torch.rand(1)", "torch.Generator().seed()"])
def test_chance_that_comes_through_torch_is_refused(lab, source):
    lab.script(f"import torch; {source}; torch.manual_seed(1)", "common.py")
    run = lab.launch("--preload=torch,common", lab.script(""))
    assert run.finish() == 2 and "importing common draws random numbers" in run.notices[-1]


@pytest.mark.long
def test_torchs_large_parts_are_forked(lab):
    script = lab.script("import sys; print('torch._dynamo' in sys.modules)")
    modules = "numpy.random,torch,torch._dynamo,torch.distributed.fsdp"
    run = lab.launch(f"--preload={modules}", script)
    assert run.finish() == 0 and run.lines == ["True"]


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
        ("import os; os.environ['MASTER_PORT']", "KeyError.*RANK and its kin are not yet set"),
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
