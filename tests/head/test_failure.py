"""One rank fails, or one agent is signalled, and every node ends with one verdict."""

import os
import signal
import sys

import pytest

from harness import CASES, fresh_torch, without_torch

pytestmark = without_torch

LONG = "--barrier-timeout=600", "--shutdown-timeout=600", "--heartbeat-timeout=600"
SLEEPER = """
    import os, time
    print("ready", os.getpid(), os.getppid())
    while True:  # Python runs no handler for a signal that comes as it goes to sleep
        time.sleep(0.1)
"""


@pytest.mark.parametrize("peers", ["busy", "done"])
@fresh_torch
def test_remote_crash(lab, peers):
    gate = lab.gate()
    job = lab.nodes(*LONG, "--event-log-handler=console", CASES / "remote_crash.py", peers, gate)
    job[0].expect("MARK busy" if peers == "busy" else "rank arrived")
    gate.write_text("")
    assert job.finish() == [1, 1]
    assert job.verdict.endswith("rank 1 on HOST: OSError: could not write the final shard")
    assert "Traceback" not in job[0].output


@pytest.mark.parametrize(("how", "code"), [("code", 75), ("raise", 1)])
@fresh_torch
def test_every_node_exits_with_the_failed_ranks_code(lab, how, code):
    job = lab.nodes(*LONG, CASES / "exit_code.py", how)
    assert job.finish() == [code, code]
    assert "root cause: rank 1 on HOST" in job.verdict


@pytest.mark.parametrize(
    ("statement", "code", "what"),
    [
        ("raise SystemExit(7)", 7, "exited with code 7"),
        ("sys.exit('no data')", 1, "SystemExit: no data"),
        ("os._exit(3)", 3, "exited with code 3"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", 139, "was killed by SIGSEGV"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
    ],
)
def test_ways_to_fail(lab, statement, code, what):
    script = lab.script(f"""
        import os, signal, sys, time
        if os.environ["RANK"] == "1":
            {statement}
        time.sleep(600)
    """)
    job = lab.nodes(*LONG, script)
    assert job.finish() == [code, code]
    assert job.verdict.endswith(f"rank 1 on HOST: {what}")


@pytest.mark.quick
def test_a_failing_ranks_handlers_run_while_the_others_stop_and_its_own_code_counts(lab):
    gate = lab.gate()
    script = lab.script(f"""
        import atexit, os, time

        def save():
            open("{gate}").read()
            print("crash checkpoint saved")
            os._exit(42)

        if os.environ["RANK"] == "1":
            atexit.register(save)
            raise ValueError("diverged")
        time.sleep(600)
    """)
    job = lab.nodes(*LONG, "--event-log-handler=console", script)
    job[0].expect("rank reaped")
    gate.write_text("")
    assert job.finish() == [42, 42]
    assert "crash checkpoint saved" in job[1].output


def test_a_rank_that_ignores_term_is_killed_after_the_shutdown_timeout(lab):
    gate = lab.gate()
    script = lab.script(f"""
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        rank = int(os.environ["RANK"])
        open("{gate}", "rw"[rank]).close()
        exit(4) if rank else time.sleep(600)
    """)
    job = lab.nodes("--shutdown-timeout=1", script)
    assert job.finish() == [4, 4]
    assert "killing rank 0" in job[0].output


@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda each: each.name)
def test_a_signal_to_any_agent_stops_the_job(lab, node, number):
    job = lab.nodes(*LONG, lab.script(SLEEPER))
    for run in job:
        run.expect("ready")
    job[node].signal(number)
    assert job.finish() == [128 + number] * 2
    assert f"stopped: HOST: the agent received {number.name}" in job.verdict


def test_a_signal_to_a_ranks_parent_reaches_the_agent(lab):
    job = lab.nodes(*LONG, lab.script(SLEEPER))
    os.kill(int(job[1].expect(r"ready \d+ (\d+)")[0]), signal.SIGTERM)
    assert job.finish() == [143, 143]


@pytest.mark.quick
def test_a_second_interrupt_kills_at_once(lab):
    script = lab.script("""
        import signal, time
        signal.signal(signal.SIGINT, lambda *_: print("not now"))
        print("ready")
        while True:
            time.sleep(0.1)
    """)
    job = lab.nodes(*LONG, script)
    for expected in ("ready", "not now"):
        for run in job:
            run.expect(expected)
        job[1].signal(signal.SIGINT)
    assert job.finish() == [130, 130]


def test_a_script_beneath_a_shell_gets_its_time_to_save(lab):
    script = lab.script("""
        import signal, sys, time

        def save(*_):
            time.sleep(4)  # longer than an orphan is given
            print("saved", flush=True)
            sys.exit()

        signal.signal(signal.SIGTERM, save)
        print("ready", flush=True)
        while True:
            time.sleep(0.1)
    """)
    run = lab.launch(*LONG, "--no-python", "sh", "-c", f"{sys.executable} -u {script}; echo after")
    run.expect("ready")
    run.signal(signal.SIGTERM)
    assert run.finish() == 143
    assert run.output.count("saved") == 1


def test_a_stopped_rank_fails_the_job(lab):
    job = lab.nodes("--heartbeat-timeout=3", lab.script(SLEEPER))
    os.kill(int(job[1].expect(r"ready (\d+)")[0]), signal.SIGSTOP)
    assert job.finish() == [1, 1]
    assert job.verdict.endswith("rank 1 on HOST: was stopped by a signal for 3 s")


def test_a_rank_that_holds_the_gil_is_healthy(lab):
    script = lab.script("import ctypes; ctypes.PyDLL(None).sleep(7); print('done')")
    job = lab.nodes("--heartbeat-timeout=3", script)
    assert job.finish() == [0, 0]
    assert job.output == "done\ndone\n"


@pytest.mark.parametrize("frozen", [0, 1], ids=["head", "other node"])
@fresh_torch
def test_a_silent_node_is_lost(lab, frozen):
    job = lab.nodes("--heartbeat-timeout=3", lab.script(SLEEPER))
    for run in job:
        run.expect("ready")
    job[frozen].signal(signal.SIGSTOP)
    assert job[1 - frozen].finish() == 1
    assert "was silent for 3 s" in job[1 - frozen].notices[-1]
    job[frozen].signal(signal.SIGCONT)
    assert job[frozen].finish() == 1
