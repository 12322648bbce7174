"""Real jobs whose fault is not in a late rank's own line: all hang alike, or a child dies."""

import json
import os
import runpy
import signal
import subprocess

import pytest

from harness import (
    CASES,
    Nodes,
    line_of,
    needs_recorder,
    preloaded_torch,
    skip_outside_ci,
    without_torch,
)

pytestmark = preloaded_torch

JOB = CASES / "puzzling_job.py"
ANSWERS = runpy.run_path(str(CASES / "puzzling_answers.py"))
OWN_SHM = "unshare", "-rm", "sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "sh"


# `scripts/plant-faults --puzzling` runs every variant of every kind.
@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        ("wrong_size", 1),
        ("wrong_rank", 0),
        ("wrong_port", 0),
        ("stuck_worker", 1),
        ("crashed_worker", 0),
        pytest.param("thread_collective", 0, marks=needs_recorder),
    ],
)
def test_the_answer(lab, kind, variant):
    limit = [] if (kind, variant) in ANSWERS["END_BY_THEMSELVES"] else ["--hang-timeout=5"]
    run = lab.launch("--nproc-per-node=3", "--report=r.json", *limit, JOB, kind, 1, 1, variant)
    assert run.finish() == 1
    cause = json.loads((lab.folder / "r.json").read_text())["root_cause"]
    assert ANSWERS["is_right"](cause, kind, 1, variant, 3), cause


def test_a_warning_has_the_line_of_a_loaders_worker_and_so_has_the_stop(lab):
    run = lab.launch("--nproc-per-node=2", "--hang-warning=2", JOB, "stuck_worker", 1, 1, 0)
    run.expect("warning: .* its loader's worker stands at .* in fetch_sample")
    run.signal(signal.SIGTERM)
    assert run.finish() == 143
    assert "in fetch_sample, " in Nodes([run]).diagnosis


def test_a_warning_cuts_no_call_of_a_slow_worker_short(lab):
    run = lab.launch("--nproc-per-node=2", "--hang-warning=1", JOB, "slow_worker", 1, 1, 0)
    assert run.finish() == 0


STALE_LOCK = """
    import os, time
    def wait_for_build():
        print("stuck", os.getpid()); time.sleep(600)
    wait_for_build()
"""


@without_torch
def test_ranks_that_hang_alike_get_a_warning_and_a_stop_that_strikes_them_first_shows_where(lab):
    script = lab.script(STALE_LOCK)
    job = lab.nodes("--hang-warning=2", script)
    place = f"{line_of(script, 'stuck')}in wait_for_build"
    job[0].expect(f"warning: .* ranks 0-1 .* each is idle at .*{place}")
    agents = [run.process.pid for run in job]
    ranks = [int(run.expect(r"stuck (\d+)\n")[0]) for run in job]
    # As under SLURM, no agent has time for a question between its signal and the ranks'.
    for pids, name in ((agents, "SIGSTOP"), (agents + ranks, "SIGTERM"), (agents, "SIGCONT")):
        for pid in pids:
            os.kill(pid, signal.Signals[name])
    assert job.finish() == [143, 143]
    assert f"ranks 0-1 stood at {script.parent}/{place}, " in job.diagnosis


@without_torch
def test_a_stop_shows_where_the_ranks_stood_before_any_warning(lab):
    run = lab.launch("--nproc-per-node=2", lab.script(STALE_LOCK))
    run.expect("stuck", 2)
    run.signal(signal.SIGTERM)
    assert run.finish() == 143 and len(run.notices) == 1
    assert "ranks 0-1 stood at " in run.lines[-1] and "in wait_for_build, " in run.lines[-1]


@without_torch
@pytest.mark.parametrize(
    ("leave", "code"), [("os._exit(3)", 3), ("sys.exit(4)", 4), ("os.kill(os.getpid(), 9)", 137)]
)
def test_an_exception_whose_hook_ends_the_process(lab, leave, code):
    lab.allow_any_time("diagnosis.failures.printed_errors.SILENCE_BEFORE_SIGNAL")
    script = lab.script(f"""
        import os, sys, traceback
        sys.excepthook = lambda *error: (traceback.print_exception(*error), {leave})
        raise KeyError("label")
    """)
    run = lab.launch(script)
    assert run.finish() == code
    assert run.notices[-1].endswith(": KeyError: 'label'")
    assert "line 3, in <module>" in Nodes([run]).diagnosis


@without_torch
def test_an_exception_that_the_script_has_trained_past_is_no_cause(lab):
    script = lab.script("""
        import os, time, traceback, safelaunch
        try:
            open("optional.cfg")
        except OSError:
            traceback.print_exc()
        for _ in range(400):
            safelaunch.heartbeat(); time.sleep(0.01)
        os._exit(3)
    """)
    run = lab.launch("--hang-timeout=600", script)
    assert run.finish() == 3
    assert run.notices[-1].endswith(": exited with code 3")


@without_torch
def test_a_crash_in_a_pool_has_no_false_lead(lab):
    script = lab.script("""
        import ctypes, multiprocessing
        def decode(_):
            ctypes.string_at(0)
        list(multiprocessing.get_context("fork").Pool(1).imap(decode, [0]))
    """)
    run = lab.launch("--hang-timeout=2", script)
    assert run.finish() == 1
    assert "SIGSEGV" in run.notices[-1] and "IndexError" not in run.output
    assert "suspect the native code" in run.lines[-1]


@without_torch
@pytest.mark.parametrize("producer", ["threading.Thread", "multiprocessing.Process"])
def test_a_producer_that_has_died(lab, producer):
    script = lab.script(f"""
        import multiprocessing, queue, threading
        def produce():
            raise KeyError("label")
        if __name__ == "__main__":
            {producer}(target=produce).start()
            queue.Queue().get()
    """)
    run = lab.launch("--hang-timeout=2", script)
    assert run.finish() == 1
    assert run.notices[-1].endswith(f"has died at {script}:3 in produce of KeyError: 'label'")


@without_torch
def test_what_a_killed_rank_leaves_in_dev_shm_is_named_and_stays(lab):
    if subprocess.run([*OWN_SHM, "true"], capture_output=True).returncode:
        skip_outside_ci("it needs user namespaces, for a /dev/shm of its own")
    script = lab.script("""
        import os
        open(f"/dev/shm/sample cache {os.getpid()}", "wb").write(bytes(3 << 20))
        open("neighbour", "w").close(); open("neighbour-done").read()
        os.rename("/dev/shm/held", f"/dev/shm/in-use-{os.getpid()}")
        os.kill(os.getpid(), 9)
    """)
    # Another /dev/shm, beneath this one, has open files of the same inode numbers.
    other = "exec 3>/dev/shm/a 4>/dev/shm/b 5>/dev/shm/c; mount -t tmpfs shm /dev/shm"
    neighbour = "(cat neighbour; touch /dev/shm/neighbours; : >neighbour-done) &"
    lab.gate("neighbour"), lab.gate("neighbour-done")
    job = f"touch /dev/shm/older; exec 7>/dev/shm/held; {neighbour} {lab.safelaunch} {script}"
    shell = f"{other}; {job}; ls /dev/shm"
    run = lab.command(*OWN_SHM, "sh", "-c", shell)
    assert run.finish() == 0
    run.expect(r"left in /dev/shm .* now unused: sample cache \d+ \(3 MiB\)\n")
    run.expect(r"in-use-\d+\nneighbours\nolder\nsample cache \d+\n$")
