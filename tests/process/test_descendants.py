"""Nothing of the job outlives it, and nothing else is touched. `lab` checks for leftovers too."""

import os
import signal
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from harness import CASES, SAFELAUNCH, fresh_torch, is_running, wait_for_exit, without_torch

pytestmark = without_torch

DAEMON = """
    import os, signal, sys, time
    ready, report = os.pipe()
    if not os.fork():
        os.setsid()
        if not os.fork():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.write(report, str(os.getpid()).encode())
            os.closerange(0, 64)
            os.execve("/bin/sleep", ["sleep", "600"], {})
        os._exit(0)
    print("daemon", os.read(ready, 20).decode(), "parent", os.getppid())
    time.sleep(float(sys.argv[1]))
"""


def daemons(job):
    return [run.expect(r"daemon (\d+)")[0] for run in job]


@fresh_torch
def test_killed_with_children(lab):
    name = f"safelaunch_test_{uuid.uuid4().hex}"
    job = lab.nodes(CASES / "killed_with_children.py", name)
    assert job.finish() == [137, 137]
    assert job.verdict.endswith("rank 1 on HOST: was killed by SIGKILL")
    assert list(Path("/dev/shm").glob(f"{name}*")) == []


@fresh_torch
def test_torchs_shared_memory_manager_gets_to_clean_up(lab):
    script = lab.script("""
        import time, torch, torch.multiprocessing
        torch.multiprocessing.set_sharing_strategy("file_system")
        tensor = torch.ones(4).share_memory_()
        print("segment", tensor.untyped_storage()._share_filename_cpu_()[1].decode())
        time.sleep(600)
    """)
    run = lab.launch(script)
    segment = Path("/dev/shm" + run.expect(r"segment (\S+)")[0])
    assert segment.exists()
    run.signal(signal.SIGTERM)
    assert run.finish() == 143
    assert not segment.exists()


def test_a_daemon_that_hides_and_ignores_term_ends_with_the_job(lab):
    job = lab.nodes(lab.script(DAEMON), 0)
    assert job.finish() == [0, 0]
    assert not any(map(is_running, daemons(job)))
    assert "ending what the ranks left idle" in job[0].output


@pytest.mark.parametrize("node", [0, 1], ids=["head", "other node"])
@fresh_torch
def test_nothing_outlives_a_killed_agent(lab, node):
    job = lab.nodes("--heartbeat-timeout=600", lab.script(DAEMON), 600)
    hidden = daemons(job)
    job[node].signal(signal.SIGKILL)
    assert sorted(job.finish()) == [-signal.SIGKILL, 1]
    assert not any(map(is_running, hidden))
    assert "agent" in job[1 - node].notices[-1]


def test_a_guard_that_is_killed_as_it_cleans_up_is_not_waited_for(lab):
    """SLURM kills it a moment after the agent. Rank 0's TERM shows that the head has heard it."""
    script = lab.script("""
        import os, signal, time
        guard, is_first = os.getppid(), os.environ["RANK"] == "0"
        signal.signal(signal.SIGTERM, lambda *_: is_first and os.mkdir("heard"))
        print("ready")
        while not os.path.exists("heard"):
            time.sleep(0.05)
        is_first or os.kill(guard, signal.SIGKILL)
    """)
    job = lab.nodes("--heartbeat-timeout=600", script)
    for run in job:
        run.expect("ready")
    job[1].signal(signal.SIGKILL)
    assert job.finish() == [1, -signal.SIGKILL]
    assert job[0].notices[-1].endswith("the agent was killed")
    assert lab.launch("--no-python", "true").finish() == 0  # which removes that node's folder


@pytest.mark.quick
def test_nothing_outlives_a_killed_guard(lab):
    job = lab.nodes(lab.script(DAEMON), 600)
    hidden = daemons(job)
    os.kill(int(job[1].expect(r"parent (\d+)")[0]), signal.SIGKILL)
    assert job.finish() == [1, 1]
    assert not any(map(is_running, hidden))
    assert job.verdict.endswith("the guard was killed")


@pytest.mark.parametrize(("status", "uploaded"), [(0, True), (3, False)])
def test_a_working_orphan_may_finish_only_after_success(lab, status, uploaded):
    upload = lab.script(
        """
        import time
        with open("parts", "wb", buffering=0) as parts:
            for _ in range(30):
                parts.write(bytes(4096))
                time.sleep(0.2)
        print("uploaded")
        """,
        "upload.py",
    )
    script = lab.script(f"import os; os.system('{sys.executable} {upload} &'); exit({status})")
    run = lab.launch(script)
    assert run.finish() == status
    assert ("uploaded" in run.lines) == uploaded


def test_keep_descendants(lab):
    run = lab.launch("--keep-descendants", lab.script(DAEMON), 0)
    assert run.finish() == 0
    daemon = psutil.Process(int(daemons([run])[0]))
    assert is_running(daemon.pid)
    daemon.kill()
    wait_for_exit(daemon.pid)


def test_a_child_that_the_agent_inherited_is_not_the_jobs(lab):
    script = lab.script(DAEMON)
    shell = f"env -i sleep 600 >&- 2>&- & echo stranger $!; exec {SAFELAUNCH} {script} 0"
    run = lab.command("sh", "-c", shell)
    assert run.finish() == 0
    stranger = psutil.Process(int(run.expect(r"stranger (\d+)")[0]))
    assert is_running(stranger.pid)
    stranger.kill()


@pytest.mark.parametrize(
    "idler", ["sleep 6000", "tail -f /dev/null | cat >/dev/null", "sleep infinity | cat"]
)
def test_an_idle_orphan_is_ended(lab, idler):
    run = lab.launch("--exit-timeout=600", "--no-python", "sh", "-c", f"{idler} &")
    assert run.finish() == 0 and "ending what the ranks left idle" in run.output


def test_a_short_sleep_is_not_taken_for_idling(lab):
    run = lab.launch("--no-python", "sh", "-c", "(sleep 2; echo uploaded) &")
    assert (run.finish(), run.lines) == (0, ["uploaded"])
