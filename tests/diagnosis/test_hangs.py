"""Each kind of hang names the right rank and line."""

import os
import signal
import sys
from pathlib import Path

import pytest

from harness import (
    CASES,
    TORCH,
    fresh_torch,
    line_of,
    needs_recorder,
    preloaded_torch,
    without_torch,
)

pytestmark = preloaded_torch

MISSED = "never arrived at all_reduce #4" if TORCH >= (2, 8) else "keeps its peers waiting"
IMPATIENT = "--hang-timeout=3"
either_node = pytest.mark.parametrize("culprit", [0, pytest.param(1, marks=fresh_torch)])

STEPS = """
    everyone = dist.new_group()
    for step in range(5):
        if step == 3 and rank == {culprit}:
            {fault}  # FAULT
        dist.all_reduce(torch.ones(4))  # WAIT
"""


def with_fault(lab, fault, culprit=1):
    return lab.torch_script(STEPS.format(culprit=culprit, fault=fault))


@needs_recorder
@fresh_torch
def test_stalled_rank(lab):
    script = CASES / "stalled_rank.py"
    job = lab.nodes("--hang-timeout=6", "--nproc-per-node=2", script)
    assert job.finish() == [1, 1]
    accusation = "never arrived at all_reduce #4 of the default group; it is idle at"
    assert f"root cause: rank 1 on HOST: {accusation}" in job.verdict
    assert line_of(script, "time.sleep(600)") in job.verdict
    assert "time.sleep(600)" in job.diagnosis and "affected: ranks 0,2-3 in" in job.diagnosis
    assert "  ranks 0,2-3:\n    MainThread\n" in job[0].output  # equal stacks are folded


@either_node
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("while True: pass", "it is working at"),
        ("__import__('ctypes').PyDLL(None).sleep(600)", "it is idle, in a call that holds the GIL"),
        ("os.kill(os.getpid(), 19)", "it is stopped by a signal at"),
    ],
    ids=["busy", "holding the GIL", "frozen"],
)
def test_a_rank_that_never_arrives(lab, fault, words, culprit):
    script = with_fault(lab, fault, culprit)
    job = lab.nodes("--hang-timeout=5", script)
    assert job.finish() == [1, 1]
    assert f"root cause: rank {culprit} on HOST: {MISSED}" in job.verdict
    assert words in job.verdict and line_of(script, "FAULT") in job.verdict


def test_a_rank_that_is_stuck_in_the_kernel(lab):
    """The parent of a vfork sleeps uninterruptibly until its child, here blocked, has started."""
    opens = f"[(os.POSIX_SPAWN_OPEN, 0, '{lab.gate()}', os.O_RDONLY, 0)]"
    script = with_fault(lab, f"os.posix_spawn('/bin/true', ['true'], {{}}, file_actions={opens})")
    job = lab.nodes("--hang-timeout=6", "--shutdown-timeout=1", script)
    assert job.finish() == [1, 1]
    assert f"rank 1 on HOST: {MISSED}" in job.verdict and "stuck in the kernel" in job.verdict
    assert line_of(script, "FAULT") in job.verdict


@needs_recorder
@pytest.mark.quick
def test_the_chain_of_waits_is_followed_through_a_subgroup(lab):
    script = lab.torch_script("""
        pair = dist.new_group([1, 2])
        if rank == 2:
            time.sleep(600)  # FAULT
        if rank:
            dist.all_reduce(torch.ones(1), group=pair)
        dist.barrier()
    """)
    job = lab.nodes(IMPATIENT, script, count=3)
    assert job.finish() == [1, 1, 1]
    assert "rank 2 on HOST: never arrived at" in job.verdict
    assert line_of(script, "FAULT") in job.verdict
    assert "rank 1 in all_reduce #1 of the group of ranks 1-2" in job.diagnosis


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("dist.broadcast(torch.ones(4), src=1)", "called a different collective than its peers"),
        ("dist.all_reduce(torch.ones(4000))", "called all_reduce with a different size"),
        pytest.param("dist.barrier(everyone)", "closing a cycle of waits", marks=fresh_torch),
    ],
    ids=["collective", "size", "cycle"],
)
@needs_recorder
def test_a_deadlock_is_ended_unasked_and_the_odd_one_named(lab, fault, words):
    script = with_fault(lab, fault, culprit=2)
    job = lab.nodes(script, count=3)
    assert job.finish()[0] != 0
    assert "root cause: rank 2 on HOST" in job.verdict and words in job.verdict
    assert line_of(script, "FAULT") in job.verdict


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("dist.recv(torch.ones(1), src=1 - rank)", "form a cycle of waits"),
        (
            "dist.barrier() if rank else dist.all_reduce(torch.ones(1))",
            "called different collectives",
        ),
        (
            "dist.all_reduce(torch.ones(1000 * (1 + rank)))",
            "called all_reduce with different sizes",
        ),
    ],
    ids=["cycle", "collectives", "sizes"],
)
@needs_recorder
def test_between_two_ranks_nobody_is_singled_out(lab, line, words):
    job = lab.nodes(lab.torch_script(line))
    assert job.finish()[0] != 0
    assert (
        f"ranks 0-1 on HOST: they {words}; the evidence does not single out a rank" in job.verdict
    )


@needs_recorder
@fresh_torch
def test_a_barrier_in_finally_does_not_hide_the_exception(lab):
    script = lab.torch_script("""
        try:
            if rank == 1:
                raise ValueError("corrupt sample")
            dist.all_reduce(torch.ones(1))
        finally:
            dist.barrier()
    """)
    job = lab.nodes(script)
    assert job.finish() == [1, 1]
    assert "root cause: rank 1 on HOST" in job.verdict
    assert "is handling ValueError: corrupt sample" in job.diagnosis


BEFORE_INIT = """
    import datetime, os, sys, time, torch.distributed as dist
    if os.environ["RANK"] == "{culprit}":
        {fault}  # FAULT
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds={timeout}))
"""


@pytest.mark.parametrize(
    ("culprit", "options", "timeout"),
    [(0, [IMPATIENT], 600), (1, [], 8)],
    ids=["by --hang-timeout", "by torch's timeout"],
)
@fresh_torch
def test_a_stall_before_init(lab, culprit, options, timeout):
    script = lab.script(
        BEFORE_INIT.format(culprit=culprit, fault="time.sleep(600)", timeout=timeout)
    )
    job = lab.nodes(*options, script)
    assert job.finish() == [1, 1]
    assert f"rank {culprit} on HOST: stalled before init_process_group()" in job.verdict
    assert line_of(script, "FAULT") in job.verdict


@fresh_torch
def test_a_rank_that_ends_before_init_is_proof_enough(lab):
    job = lab.nodes(lab.script(BEFORE_INIT.format(culprit=1, fault="sys.exit()", timeout=600)))
    assert job.finish() == [1, 1]
    assert job.verdict.endswith("rank 1 on HOST: ended early, before init_process_group()")


@fresh_torch
def test_a_stall_inside_init(lab):
    fault = "dist.distributed_c10d._update_default_pg = lambda group: time.sleep(600)"
    script = lab.script(
        BEFORE_INIT.format(culprit=1, fault=fault, timeout=600) + "    dist.barrier()"
    )
    job = lab.nodes(IMPATIENT, script)
    assert job.finish() == [1, 1]
    assert "rank 1 on HOST: stalled inside init_process_group() at" in job.verdict
    assert line_of(script, "FAULT") in job.verdict


def test_a_rank_that_leaves_by_os_exit_is_blamed_for_its_peers_errors(lab):
    job = lab.nodes(with_fault(lab, "os._exit(0)"))
    assert job.finish() == [1, 1]
    assert "rank 1 on HOST: exited with code 0 while its peers still needed it" in job.verdict


@pytest.mark.parametrize(
    "wait", ["dist.all_reduce(torch.ones(1), group=hasty)", "dist.recv(torch.ones(1), 1, hasty)"]
)
@fresh_torch
def test_when_torch_times_out_first_the_awaited_rank_is_still_the_cause(lab, wait):
    script = lab.torch_script(f"""
        import datetime
        dist.barrier()
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=3))
        try:
            if rank == 1:
                time.sleep(600)  # FAULT
            {wait}
        finally:
            dist.destroy_process_group()
    """)
    job = lab.nodes(script)
    assert job.finish() == [1, 1]
    assert "root cause: rank 1 on HOST" in job.verdict and line_of(script, "FAULT") in job.verdict
    assert "torch's timeout fired on rank 0" in job.diagnosis


def test_a_wait_may_outlast_the_groups_timeout_as_far_as_torch_lets_it(lab):
    """gloo's `recv` keeps to the timeout with which its group was made."""
    gate = lab.gate()
    script = lab.torch_script("""
        import datetime
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        backend.options._timeout = datetime.timedelta(seconds=1)
        if rank == 1:
            open("gate").read()
        (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)
    """)
    job = lab.nodes("--hang-warning=9", script)
    job[0].expect("warning: rank 0 waited .* in recv|warning: rank 0 waited .* rank 1 on")
    gate.write_text("")
    assert job.finish() == [0, 0]


@pytest.mark.long
def test_gloos_timeout_counts_for_each_peer_of_a_gather(lab):
    script = lab.torch_script("""
        import datetime
        group = dist.new_group(timeout=datetime.timedelta(seconds=25))
        dist.barrier()
        time.sleep(20 * rank)
        parts = None if rank else [torch.ones(1) for _ in range(3)]
        dist.gather(torch.ones(1), parts, group=group)
    """)
    assert lab.launch("--nproc-per-node=3", script).finish() == 0


@pytest.mark.long
def test_a_silent_node_is_named_before_it_counts_as_lost(lab):
    script = with_fault(lab, "print('stalled'); time.sleep(600)")
    job = lab.nodes("--hang-warning=6", "--heartbeat-timeout=15", script)
    job[1].expect("stalled")
    job[1].signal(signal.SIGSTOP)
    assert job[0].finish() == 1
    job[1].signal(signal.SIGCONT)
    assert job[1].finish() == 1
    assert "its node is silent, and its peers wait in all_reduce" in job[0].output
    assert job[0].notices[-1].endswith("the node was silent for 15 s")


def test_a_long_wait_gets_a_warning_and_then_a_note(lab):
    gate = lab.gate()
    script = with_fault(lab, f"open('{gate}').read()")
    job = lab.nodes("--hang-warning=3", script)
    # A start that is uneven enough earns a warning too.
    warning = job[0].expect(f"warning: rank 0 waited .*{line_of(script, 'FAULT')}.*")[0]
    gate.write_text("")
    assert job.finish() == [0, 0]
    assert "rank 1 on" in warning and "idle at" in warning
    assert "the job has recovered" in job[0].notices[-1]


def test_a_hang_uses_up_a_restart(lab):
    script = with_fault(lab, "time.sleep(600 * (os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'))")
    job = lab.nodes(IMPATIENT, "--max-restarts=1", script)
    assert job.finish() == [0, 0]
    assert "restart 1 of 1 after rank 1 on" in job[0].output


@without_torch
def test_py_spy_adds_the_native_frames(lab):
    if not Path(sys.executable).with_name("py-spy").exists():
        pytest.skip("py-spy is not installed")
    spy = lab.command(
        Path(sys.executable).with_name("py-spy"), "dump", "--native", f"--pid={os.getpid()}"
    )
    if spy.finish():
        pytest.skip(f"py-spy cannot attach here: {spy.output}")
    lab.allow_any_time(
        "probes.stack_dumps.TIME_FOR_NATIVE_STACK",
        "diagnosis.ranks.probing.TIME_FOR_STACKS",
        "model.pace.TIME_FOR_STACKS",
    )
    script = lab.script("import ctypes; ctypes.CDLL(None).sleep(600)")
    run = lab.launch("--hang-timeout=2", script)
    assert run.finish() == 1
    assert "in native code" in run.output and "sleep" in run.output.partition("in native code")[2]


@pytest.mark.parametrize(
    ("before", "words"),
    [
        (
            "threading.Thread(target=lambda: time.sleep(600), daemon=True).start()",
            "has a thread at",
        ),
        ("sys.excepthook = lambda *_: os._exit(0)", "has an excepthook"),
    ],
    ids=["thread", "excepthook"],
)
def test_a_deadlock_with_a_way_out_is_reported_at_once(lab, before, words):
    script = lab.torch_script(f"{before}\ndist.recv(torch.ones(1), src=1 - rank)")
    run = lab.launch("--nproc-per-node=2", "--hang-warning=600", script)
    run.expect(f"no proof of a deadlock, since rank 0 {words}")
    run.signal(signal.SIGTERM)
    assert run.finish() == 143
