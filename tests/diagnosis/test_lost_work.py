"""Exit 0 means that all the work was done: in threads, in exit handlers and in descendants."""

import contextlib
import fcntl
import gzip
import json
import os
import socket
import subprocess
import sys
import zipfile

import pytest

from harness import PATIENCE, line_of, without_torch

pytestmark = without_torch

SAVER = """
import os, queue, signal, subprocess, threading, time
results = queue.Queue()

def deliver(*_):
    results.put("all of it")

def in_daemon(wait):
    threading.Thread(target=lambda: (wait(), deliver()), name="fetcher", daemon=True).start()

def save():
    with open("result", "w") as file:
        file.write(results.get())

threading.Thread(target=save, name="saver").start()
"""
FROM_ORPHAN = """
source, sink = os.pipe()
subprocess.run("(sleep 7; echo) &", shell=True, stdout=sink)
in_daemon(lambda: os.read(source, 1))
"""
ON_CHILDS_END = "signal.signal(signal.SIGCHLD, deliver); child = subprocess.Popen(['sleep', '7'])"
SAVE = "open('result', 'w').write('all of it')"
long = pytest.mark.long


def result(lab):
    path = lab.folder / "result"
    return path.read_text() if path.exists() else None


def leaving(lab, place, code):
    """A script that has `code` run after its last line."""
    if place == "descendant":
        start = f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {code!r}])"
    else:
        start = f"import atexit; atexit.register(exec, {code!r}, {{}})"
    return lab.script(start)


@pytest.mark.parametrize(
    "fetch",
    [
        "in_daemon(lambda: time.sleep(7))",
        pytest.param("in_daemon(lambda: threading.Event().wait(7))", marks=long),
        pytest.param("in_daemon(lambda: subprocess.run(['sleep', '7']))", marks=long),
        pytest.param("signal.signal(signal.SIGALRM, deliver); signal.alarm(7)", marks=long),
        pytest.param(FROM_ORPHAN, marks=long),
        pytest.param(ON_CHILDS_END, marks=long),
    ],
    ids=["sleep", "timer", "child", "alarm", "orphan", "signal"],
)
def test_a_saver_waits_for_a_sleep_that_outlasts_every_limit(lab, fetch):
    run = lab.launch("--exit-timeout=0.2", lab.script(SAVER + fetch))
    assert (run.finish(), result(lab)) == (0, "all of it")


@pytest.mark.quick
def test_to_cut_what_might_have_worked_is_no_success_and_no_reason_to_restart(lab):
    script = lab.script(f"""{SAVER}
def retry():
    while True: time.sleep(0.05)

in_daemon(retry if os.environ["RANK"] == "1" else int)
print("started")
""")
    job = lab.nodes("--exit-timeout=0.1", "--max-restarts=2", "--report=report.json", script)
    assert job.finish() == [95, 95]
    assert job.output.count("started\n") == 2
    assert "rank 1 on HOST: " in job.verdict and "thread 'fetcher'" in job.verdict
    assert line_of(script, "while True") in job.verdict
    assert "thread 'saver'" in job.diagnosis and line_of(script, "results.get") in job.diagnosis
    report = json.loads((lab.folder / "report.json").read_text())
    assert (report["exit_code"], report["root_cause"]["kind"]) == (95, "cut short")
    assert report["root_cause"]["frames"][-1]["function"] == "retry"


def test_a_timer_that_sets_itself_again_is_named(lab):
    script = lab.script("""
        import threading
        def flush(): threading.Timer(0.2, flush).start()
        flush()
    """)
    run = lab.launch("--exit-timeout=0.1", script)
    assert run.finish() == 95
    assert "Timer" in run.output and line_of(script, "def flush") in run.output


def test_the_archives_of_a_thread_that_is_left_behind_come_out_whole(lab):
    script = lab.script("""
        import gzip, threading, zipfile

        def write():
            with gzip.open("a.gz", "wt") as text, zipfile.ZipFile("a.zip", "w") as archive:
                text.write("all of it")
                archive.writestr("result", "all of it")
                threading.Event().wait()

        threading.Thread(target=write).start()
    """)
    assert lab.launch("--exit-timeout=0.3", script).finish() == 0
    assert gzip.decompress((lab.folder / "a.gz").read_bytes()) == b"all of it"
    with zipfile.ZipFile(lab.folder / "a.zip") as archive:
        assert archive.read("result") == b"all of it"


def test_to_cut_a_child_with_a_file_of_its_own_is_no_success(lab):
    script = lab.script("""
        import multiprocessing, threading
        log = open("log", "w")

        def write():
            with open("result", "w") as file:
                file.write("all of it")
                threading.Event().wait()

        multiprocessing.get_context("fork").Process(target=write).start()
    """)
    run = lab.launch("--exit-timeout=0.2", script)
    assert run.finish() == 95 and f"{lab.folder}/result open for writing" in run.output


def test_idle_pools_and_loops_can_wake_nobody(lab):
    script = lab.script(f"""
import asyncio, concurrent.futures, multiprocessing
processes = multiprocessing.get_context("fork").Pool(2)
processes.map(abs, range(4))
threads = concurrent.futures.ThreadPoolExecutor(2)
threads.submit(int).result()
both_ways = multiprocessing.Pipe()
managed = multiprocessing.get_context("fork").Manager().Queue()
{SAVER}
in_daemon(asyncio.new_event_loop().run_forever)
in_daemon(both_ways[0].recv)
threading.Thread(target=managed.get).start()
""")
    run = lab.launch("--exit-timeout=1", script)
    assert run.finish() == 0 and "its script's status, 0, stands" in run.output
    assert "Traceback" not in run.output


def test_a_thread_that_an_exit_handler_wakes_may_finish(lab):
    slow_saver = SAVER.replace("results.get()", "(results.get(), time.sleep(0.5))[0]")
    script = lab.script(f"{slow_saver}import atexit; atexit.register(deliver)")
    run = lab.launch("--exit-timeout=1", script)
    assert (run.finish(), result(lab)) == (0, "all of it")


@long
def test_a_monitors_output_does_not_keep_a_blocked_rank_alive(lab):
    lab.script("#!/bin/sh\nwhile :; do seq 1000; sleep 0.1; done", "nvidia-smi").chmod(0o755)
    script = lab.script(f"{SAVER}subprocess.Popen('./nvidia-smi', stdout=subprocess.DEVNULL)")
    assert lab.launch("--exit-timeout=1", script).finish() == 0


@pytest.mark.parametrize("place", ["descendant", pytest.param("exit handler", marks=long)])
def test_time_spent_behind_a_slow_reader_does_not_count(lab, place):
    script = leaving(lab, place, f"for number in range(50_000): print(number, 'x' * 60)\n{SAVE}")
    launch = f"{lab.safelaunch} --exit-timeout=0.1 {script} 2>notices"
    run = lab.command("sh", "-c", f"{launch} | (read first; sleep 8; wc -l)")
    assert (run.finish(), run.lines, result(lab)) == (0, ["49999"], "all of it")


RETRY = """
import fcntl, time
{before}
while True:
    try: fcntl.flock({file}, fcntl.LOCK_EX | fcntl.LOCK_NB); break
    except OSError: time.sleep({pause})
"""
LOCKING = {
    "lock": "import fcntl; fcntl.flock(lock := open('lock'), fcntl.LOCK_EX)",
    "retried lock": RETRY.format(before="lock = open('lock')", file="lock", pause=1),
    "reopened lock": RETRY.format(before="", file="open('lock')", pause=0.05),
}


@contextlib.contextmanager
def outsider(lab, kind):
    """Yields code that waits for something outside the job, and what ends that wait."""
    if kind == "fifo":
        gate = lab.gate()
        yield "open('gate').read()", lambda: os.close(os.open(gate, os.O_WRONLY | os.O_NONBLOCK))
    elif kind in LOCKING:
        with open(lab.folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield LOCKING[kind], lock.close
    else:
        family = socket.AF_UNIX if kind == "unix" else socket.AF_INET
        address = f"\0{lab.folder.name}{os.getpid()}" if kind == "unix" else ("127.0.0.1", 0)
        with socket.create_server(address, family=family) as server:
            server.settimeout(PATIENCE)
            connect = f"s = socket.socket({family:d}); s.connect({server.getsockname()!r})"
            yield f"import socket; {connect}; s.recv(1)", lambda: server.accept()[0].close()


@pytest.mark.parametrize(
    "kind", ["unix", *(pytest.param(each, marks=long) for each in ("tcp", "fifo", *LOCKING))]
)
def test_a_descendant_gets_the_exit_timeout_for_an_answer(lab, kind):
    with outsider(lab, kind) as (wait, answer):
        run = lab.launch("--exit-timeout=600", leaving(lab, "descendant", f"{wait}\n{SAVE}"))
        run.expect("waiting for work left running")  # after 10 s
        answer()
        assert (run.finish(), result(lab)) == (0, "all of it")


@pytest.mark.parametrize(
    ("place", "code", "named"),
    [
        ("descendant", 0, "which still waited for something outside the job"),
        ("exit handler", 95, "thread 'MainThread'"),
    ],
)
def test_a_wait_for_an_answer_that_is_cut_is_named_last(lab, place, code, named):
    with outsider(lab, "unix") as (wait, _):
        run = lab.launch("--exit-timeout=0.1", leaving(lab, place, wait))
        assert run.finish() == code and named in run.notices[-1]


def test_a_descendant_gets_one_sleep(lab):
    later = "(sleep 7; echo uploaded; sleep 500; echo again) &"
    run = lab.launch("--exit-timeout=600", "--no-python", "sh", "-c", later)
    assert run.finish() == 0 and "uploaded" in run.lines and "sleep 500" in run.notices[-1]


IDLE, POLLED = "ending what the ranks left idle", "which still slept or polled"


@pytest.mark.parametrize(
    ("monitor", "notice"),
    [
        ("while true; do nvidia-smi; sleep 0.5; done", IDLE),
        pytest.param("while true; do head -c 4000 /dev/zero; sleep 10; done", POLLED, marks=long),
        pytest.param("sh monitor.sh", IDLE, marks=long),
        pytest.param("nvidia-smi -l | tee log", IDLE, marks=long),
        pytest.param(f"{sys.executable} -m http.server --bind 127.0.0.1 0", POLLED, marks=long),
    ],
    ids=["loop", "unknown loop", "script", "repeating", "server"],
)
def test_a_forgotten_monitor_does_not_get_the_exit_timeout(lab, monitor, notice):
    table = "print('|' * 4000, flush=True); time.sleep(0.1)"
    source = f"#!{sys.executable}\nimport sys, time\n{table}\nwhile sys.argv[1:]: {table}"
    lab.script(source, "bin/nvidia-smi").chmod(0o755)
    lab.script("while true; do nvidia-smi; sleep 0.5; done", "monitor.sh")
    script = lab.script(f"import subprocess; subprocess.Popen({monitor!r}, shell=True)")
    path = {"PATH": f"{lab.folder}/bin:{lab.env['PATH']}"}
    run = lab.launch("--exit-timeout=600", script, env=path, stdout=subprocess.DEVNULL)
    assert run.finish() == 0 and notice in run.notices[-1]
