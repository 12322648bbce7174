"""Jobs that only look hung are left to finish."""

import signal
import subprocess

import pytest

from harness import CASES, assert_quiet, fresh_torch, preloaded_torch

pytestmark = preloaded_torch

# Until the head has warned twice, which is well past the time that a proof takes.
SECOND_WARNING = ("warning: rank 0 waited (?!.*init_process_group)", 2)


@pytest.mark.parametrize(
    "meanwhile",
    [
        "sum(range(10**5))",
        "time.sleep(0.1)",
        "subprocess.run(['sleep', '0.5'])",
        "torch.save(torch.ones(10**5), 'checkpoint'); time.sleep(0.1)",
    ],
    ids=["evaluation", "download", "compile", "checkpoint"],
)
def test_one_rank_may_take_as_long_as_it_likes(lab, meanwhile):
    script = lab.torch_script(f"""
        import subprocess
        while rank == 1 and not os.path.exists("go"):
            {meanwhile}
        dist.barrier()
    """)
    job = lab.nodes("--hang-warning=5", script)
    job[0].expect(*SECOND_WARNING)
    (lab.folder / "go").touch()
    assert job.finish() == [0, 0]


def test_a_call_that_holds_the_gil_is_neither_ended_nor_cut_short(lab):
    script = lab.torch_script("""
        import ctypes
        if rank == 1:
            print("unslept", ctypes.PyDLL(None).sleep(12))
        dist.barrier()
    """)
    job = lab.nodes("--hang-warning=4", script)
    assert job.finish() == [0, 0]
    assert "in a call that holds the GIL, at" in job[0].output and "unslept 0" in job[1].output


@fresh_torch
@pytest.mark.long
def test_what_looks_like_a_cycle_but_is_not(lab):
    """First the waits are asynchronous, and then a thread has yet to do its part."""
    script = lab.torch_script("""
        groups = [dist.new_group(), dist.new_group()]
        first = dist.all_reduce(torch.ones(1), group=groups[rank], async_op=True)
        time.sleep(9)
        dist.all_reduce(torch.ones(1), group=groups[1 - rank])
        first.wait()
        print("second part")
        threading.Timer(9, dist.barrier, [groups[1 - rank]]).start()
        dist.barrier(groups[rank])
    """)
    job = lab.nodes(script)
    assert job.finish() == [0, 0]
    assert "warning" not in job.output.partition("second part")[0]
    assert job.output.count("warning") == job.output.count("no proof of a deadlock")


def test_unequal_point_to_point_traffic_is_progress(lab):
    script = lab.torch_script("""
        for _ in range(40 if rank < 2 else 0):
            time.sleep(0.25 * rank)
            (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)
        dist.barrier()
    """)
    job = lab.nodes("--hang-timeout=4", script, count=3)
    assert job.finish() == [0, 0, 0]
    assert_quiet(job)


def test_a_rank_in_a_debugger(lab):
    script = lab.torch_script("""
        if rank == 1:
            breakpoint()
        dist.barrier()
    """)
    job = lab.nodes("--hang-warning=5", script, stdin=subprocess.PIPE)
    job[0].expect(*SECOND_WARNING)
    job[1].process.stdin.write(b"continue\n")
    for run in job:
        run.process.stdin.close()
    assert job.finish() == [0, 0]
    assert "it is in a debugger at" in job[0].output


@pytest.mark.parametrize("agents_too", [True, False], ids=["everything", "only the ranks"])
@fresh_torch
@pytest.mark.long
def test_a_suspended_job_is_not_ended_even_with_a_hang_timeout(lab, agents_too):
    job = lab.nodes("--hang-timeout=4", CASES / "steady_loop.py", 4)
    for run in job:
        run.expect("MARK")
    processes = [each for each in lab.processes() if agents_too or "-u" in each.cmdline()]
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    with pytest.raises(subprocess.TimeoutExpired):
        job[0].process.wait(9)
    for process in processes:
        process.send_signal(signal.SIGCONT)
    assert job.finish() == [0, 0]


@fresh_torch
@pytest.mark.long
def test_work_is_progress_before_init_and_while_nobody_waits(lab):
    script = lab.script("""
        import os, time, torch.distributed as dist

        def work():
            end = time.monotonic() + 7 * (os.environ["RANK"] == "1")
            while time.monotonic() < end:
                pass

        work()
        dist.init_process_group("gloo")
        work()
    """)
    assert lab.nodes("--hang-timeout=3", script).finish() == [0, 0]
