"""Machines on which less can be taken for granted."""

import os
import re
import resource
import shlex
import signal
import sys
import uuid
from functools import partial
from pathlib import Path

import pytest

from harness import SAFELAUNCH, fresh_torch, skip_outside_ci, without_torch

pytestmark = without_torch

TWO_NODES = "--nnodes=2", "--local-cluster"
GREET = "import os; print('hello from', os.environ['RANK'])"
BOTH = ["hello from 0", "hello from 1"]


@pytest.fixture
def root():
    if os.geteuid() != 0:
        skip_outside_ci("it takes root to make namespaces and cgroups")


@pytest.mark.parametrize("mount", ["size=4k", "ro"], ids=["full", "read-only"])
def test_an_unusable_tmpdir(lab, root, mount):
    launch = shlex.join(map(str, [SAFELAUNCH, *TWO_NODES, lab.script(GREET)]))
    fill = 'cat /dev/zero >"$TMPDIR/fill" 2>/dev/null'
    shell = f'mount -t tmpfs -o {mount} none "$TMPDIR" && ({fill}) 2>/dev/null; exec {launch}'
    run = lab.command("unshare", "--mount", "sh", "-c", shell)
    assert (run.finish(), sorted(run.lines)) == (0, BOTH)


def test_a_tmpdir_too_long_for_a_socket(lab):
    long = lab.folder / ("x" * 150)
    long.mkdir()
    run = lab.launch(*TWO_NODES, lab.script(GREET), env={"TMPDIR": str(long)})
    assert (run.finish(), sorted(run.lines)[:-1], list(long.iterdir())) == (0, BOTH, [])
    assert "has a TMPDIR of" in run.notices[0]


@pytest.mark.parametrize("closed", ["<&-", ">&-", "<&- >&- 2>&-"])
def test_closed_standard_streams(lab, closed):
    script = lab.script("import os; print('lost'); open('done' + os.environ['RANK'], 'w')")
    run = lab.command("sh", "-c", f"{SAFELAUNCH} {' '.join(TWO_NODES)} -t3 {script} {closed}")
    assert run.finish() == 0
    assert len(list(lab.folder.glob("done*"))) == 2


@pytest.mark.parametrize(("soft", "hard"), [(20, 4096), (80, 80), (32, 32)])
@fresh_torch
def test_a_low_descriptor_limit_is_raised_for_us_alone_or_named(lab, soft, hard):
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    job = lab.nodes("--nproc-per-node=2", "--no-python", "sh", "-c", "ulimit -n", preexec_fn=lower)
    if hard == 32:
        assert job.finish() == [1, 1]
        assert "file descriptors here, but the hard limit is 32" in job.verdict
    else:
        assert (job.finish(), job.output) == ([0, 0], f"{soft}\n" * 4)


def test_the_descriptors_that_a_refusal_asks_for_are_enough(lab):
    def run_with(limit):
        lower = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (limit, limit))
        return lab.launch("--nnodes=4", "--local-cluster", "--no-python", "true", preexec_fn=lower)

    for too_few in (40, 66):  # for any node, and for the head alone
        refused = run_with(too_few)
        assert refused.finish() == 1 and len(refused.lines) == 1
    assert run_with(int(refused.expect(r"needs up to (\d+)")[0])).finish() == 0


@fresh_torch
def test_failing_to_start_a_later_rank_ends_the_earlier_ones(lab):
    source = """
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, LogsDest

        class Specs(DefaultLogsSpecs):
            def reify(self, envs):
                return LogsDest(stdouts={2: "/dev/null/log"})
    """
    env = lab.plugin("torchrun.logs_specs", "broken", source, "Specs")
    run = lab.launch(
        "--nproc-per-node=4",
        "--logs-specs=broken",
        "--log-dir=logs",
        "--no-python",
        "sleep",
        600,
        env=env,
    )
    assert run.finish() == 2
    assert "cannot start rank 2" in run.notices[-1]


@pytest.mark.parametrize("jump", ["+30d", "-30d"])
def test_a_wall_clock_that_jumps(lab, jump):
    libraries = list(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
    if not libraries:
        skip_outside_ci("it takes Debian's libfaketime")
    offset = lab.script("+0", "offset")
    env = {"LD_PRELOAD": str(libraries[0]), "FAKETIME_TIMESTAMP_FILE": str(offset)}
    env |= {"FAKETIME_CACHE_DURATION": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    script = lab.script("""
        import select, time, safelaunch
        began, beats_since = time.time(), 0
        print("ready")
        while beats_since < 40:
            safelaunch.heartbeat()
            select.select([], [], [], 0.1)
            beats_since += abs(time.time() - began) > 86400
    """)
    job = lab.nodes("--heartbeat-timeout=5", "--hang-timeout=5", script, env=env)
    for run in job:
        run.expect("ready")
    offset.write_text(jump)
    codes = job.finish()
    for run in job:  # libfaketime removes these only in a process that runs its exit handlers
        for name in ("faketime_shm", "sem.faketime_sem"):
            Path(f"/dev/shm/{name}_{run.process.pid}").unlink(missing_ok=True)
    assert (codes, job.notices) == ([0, 0], [])


def test_a_rank_that_survives_sigkill_is_reported_and_the_job_ends(lab, root):
    """A process in a frozen cgroup (v1) cannot die until it is thawed."""
    freezer = Path(f"/sys/fs/cgroup/freezer/test-{uuid.uuid4().hex}")
    try:
        freezer.mkdir()
    except OSError:
        pytest.skip("it takes the freezer of cgroups v1")
    script = lab.script("import os, time; print('ready', os.getpid()); time.sleep(600)")
    run = lab.launch("--shutdown-timeout=0", script)
    try:
        (freezer / "cgroup.procs").write_text(run.expect(r"ready (\d+)")[0])
        (freezer / "freezer.state").write_text("FROZEN")
        run.signal(signal.SIGTERM)
        run.expect("stopped: ")
        assert run.process.wait(60) == 143
    finally:
        (freezer / "freezer.state").write_text("THAWED")
        run.finish()
        while (freezer / "tasks").read_text():
            os.sched_yield()
        freezer.rmdir()
    assert re.search("rank 0 on .* survived SIGKILL", run.output)


WITHOUT_PIDFD = """
    import ctypes, errno, os, struct, sys
    steps = [(0x20, 0, 0, 0), (0x15, 2, 0, 424), (0x15, 1, 0, 434), (6, 0, 0, 0x7FFF0000)]
    steps.append((6, 0, 0, 0x50000 | errno.ENOSYS))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    assert prctl(38, word(1), word(0), word(0), word(0)) == 0  # no new privileges
    assert prctl(22, word(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
    assert ctypes.CDLL(None).syscall(434, os.getpid(), 0) == -1
    os.execv(sys.argv[1], sys.argv[1:])
"""
ORPHAN_AND_FAILURE = "--no-python", "sh", "-c", "setsid sleep 600 & [ $RANK = 1 ] && exit 7; wait"


@pytest.mark.parametrize("machine", ["no pidfd", "PID 1", "not root"])
def test_a_failure_with_orphans(lab, machine, request):
    if machine != "no pidfd":
        request.getfixturevalue("root")
    prefix = {
        "no pidfd": [sys.executable, lab.script(WITHOUT_PIDFD)],
        "PID 1": ["unshare", "--pid", "--fork", "--mount-proc"],
        "not root": ["unshare", "--user", "--map-user=1000", "--map-group=1000"],
    }[machine]
    run = lab.command(*prefix, SAFELAUNCH, "--nproc-per-node=2", *ORPHAN_AND_FAILURE)
    assert run.finish() == 7
    assert run.notices[-1].endswith("exited with code 7")


@pytest.mark.parametrize(
    ("number", "words"),
    [(signal.SIGKILL, "was killed by SIGKILL"), (signal.SIGSTOP, "was stopped by a signal")],
    ids=["killed", "stopped"],
)
@fresh_torch
def test_the_death_of_the_store_is_named(lab, number, words):
    job = lab.nodes(
        "--heartbeat-timeout=4", "--event-log-handler=console", "--no-python", "sleep", 600
    )
    os.kill(int(job[0].expect(r'store opened.*"pid": (\d+)')[0]), number)
    assert job.finish() == [1, 1]
    assert f"the store's process {words}" in job.verdict


def test_an_agent_that_is_killed_as_it_makes_its_folder_leaves_none(lab):
    launcher = lab.script("""
        import os, sys
        from safelaunch.main import main
        def die(event, arguments):
            if event == "open" and str(arguments[0]).endswith("/unlocked"):
                os.kill(os.getpid(), 9)
        sys.addaudithook(die)
        main()
    """)
    run = lab.command(sys.executable, launcher, "--no-python", "true")
    assert (run.finish(), run.output, list(lab.temp.iterdir())) == (-9, "", [])
