"""The two-phase ending and its traps, on two nodes with real torch."""

import json
import os
import re
import signal
import sys

import pytest

from harness import CASES, TORCH, assert_quiet, free_port, needs_recorder, preloaded_torch

# For what a fork could do differently: how our hooks get into torch, and how the interpreter ends.
both_starts = pytest.mark.usefixtures("both_starts")

EVENTS = "--event-log-handler=console"
LONG_BARRIER = "--barrier-timeout=600"


@both_starts
def test_a_script_that_never_destroys_ends_in_order(lab):
    job = lab.nodes(EVENTS, "--nproc-per-node=2", CASES / "no_destroy.py")
    assert job.finish() == [0, 0]
    assert sorted(re.findall(r"MARK rank (\d) of 4", job.output)) == list("0123")
    assert_quiet(job)
    steps = [job.times(name) for name in ("rank arrived", "rank released", "rank reaped")]
    assert [len(times) for times in steps] == [4, 4, 4]
    arrived, released, reaped = steps
    (closed,) = job.times("store closed")
    assert max(arrived) < min(released) and max(reaped) < closed < min(job.times("exit"))


@both_starts
@pytest.mark.quick
def test_the_scripts_own_destroy_waits_for_a_rank_that_lags_in_its_last_collective(lab):
    job = lab.nodes(EVENTS, LONG_BARRIER, CASES / "lagging_rank.py")
    (pid,) = job[1].expect(r"lagging (\d+)")
    job[0].expect("waiting for rank 1")
    assert not job.times("rank released")
    os.kill(int(pid), signal.SIGCONT)
    assert job.finish() == [0, 0]
    assert "store answered yes" in job[1].output
    assert_quiet(job)


POLL_FOR_RESULT = """
    dist.barrier()
    if rank == 0:
        {finish}
    else:
        while not (os.path.exists("result") and os.path.getsize("result")):
            time.sleep(0.05)
"""


@pytest.mark.parametrize(
    ("finish", "command"),
    [
        ("dist.destroy_process_group(); open('result', 'w').write('done')", "exec {script}"),
        ("left_open = open('result', 'w'); left_open.write('done')", "exec {script}"),
        ("pass", "{script} && echo done > result"),
    ],
    ids=["after its destroy", "in a file left open", "after its Python"],
)
def test_the_barrier_holds_nothing_back_that_peers_poll_for(lab, finish, command):
    script = lab.torch_script(POLL_FOR_RESULT.format(finish=finish))
    shell = "--no-python", "sh", "-c", command.format(script=f"{sys.executable} {script}")
    job = lab.nodes(LONG_BARRIER, *shell)
    assert job.finish() == [0, 0]
    assert_quiet(job)


@both_starts
def test_the_store_outlives_the_barrier_and_the_heads_own_ranks(lab):
    gate = lab.gate()
    script = lab.torch_script(
        f"""
        dist.barrier()  # gloo fails an init whose peer leaves before it is through
        if rank == 1:
            open("{gate}").read()
            print("keys", dist.distributed_c10d._get_default_store().add("late", 7))
        """,
    )
    job = lab.nodes(EVENTS, "--barrier-timeout=0.5", script)
    job[0].expect("rank 0 on .* left the barrier after 0.5 s")
    job[0].expect("rank reaped")
    gate.write_text("")
    assert job.finish() == [0, 0]
    assert "keys 7" in job[1].output


@preloaded_torch
def test_a_rank_that_ends_right_after_init_leaves_the_store_to_the_others(lab):
    gate = lab.gate()
    job = lab.nodes(EVENTS, CASES / "init_then_exit.py", gate)
    job[0].expect("rank reaped")
    gate.write_text("")
    assert job.finish() == [0, 0]
    assert sorted(re.findall(r"is arrival (\d)", job.output)) == ["1", "2"]
    assert_quiet(job)


@pytest.mark.parametrize("how", [["bare", "wide"], ["tidy", "wide", "ddp"]], ids="-".join)
@both_starts
def test_gloo_threads_do_not_abort_the_exit(lab, how):
    job = lab.nodes(CASES / "abort_at_exit.py", *how)
    assert job.finish() == [0, 0]
    assert_quiet(job)


@both_starts
def test_threads_and_exit_handlers_may_run_collectives(lab):
    script = lab.torch_script(
        """
        def reduce(who):
            total = torch.ones(1)
            dist.all_reduce(total)
            print(who, int(total))

        def in_thread():
            threading.main_thread().join()
            reduce("thread")

        atexit.register(reduce, "handler")
        threading.Thread(target=in_thread).start()
        """,
    )
    job = lab.nodes(script)
    assert job.finish() == [0, 0]
    assert [run.lines for run in job] == [["thread 2", "handler 2"]] * 2


def test_destroy_during_an_exception_does_not_wait_and_the_script_may_recover(lab):
    gate = lab.gate()
    script = lab.torch_script(
        f"""
        dist.barrier()
        if rank == 0:
            open("{gate}").read()
        else:
            try:
                try:
                    raise ValueError("bad batch")
                finally:
                    dist.destroy_process_group()
            except ValueError:
                open("{gate}", "w").close()
        """,
    )
    job = lab.nodes(LONG_BARRIER, script)
    assert job.finish() == [0, 0]
    assert_quiet(job)


def test_the_rank_that_raised_is_blamed_though_its_peers_exit_first(lab):
    job = lab.nodes(LONG_BARRIER, CASES / "wrong_culprit.py", count=3)
    assert job.finish() == [1, 1, 1]
    assert job.verdict == "safelaunch: root cause: rank 2 on HOST: ValueError: corrupt sample"


@both_starts
def test_a_rank_that_runs_out_of_batches_is_released_and_blamed(lab):
    job = lab.nodes(LONG_BARRIER, CASES / "uneven_inputs.py")
    assert job.finish() == [1, 1]
    assert "rank 1 on HOST: finished while rank 0 waited for it in all_reduce" in job.verdict


@pytest.mark.parametrize(
    "wait", ["dist.recv(torch.ones(1), src=1)", "dist.irecv(torch.ones(1), src=1).wait()"]
)
@both_starts
def test_a_receive_from_a_finished_rank_fails_as_under_torchrun(lab, wait):
    job = lab.nodes(LONG_BARRIER, lab.torch_script(f"if rank == 0: {wait}"))
    assert job.finish() == [1, 1]
    assert "rank 1 on HOST: finished while rank 0 waited for it" in job.verdict


@preloaded_torch
def test_a_wait_that_names_no_peer_convicts_no_bystander(lab):
    script = lab.torch_script("if rank == 0: dist.irecv(torch.ones(1), src=3).wait()")
    job = lab.nodes(LONG_BARRIER, "--nproc-per-node=2", "--report=report.json", script)
    assert job.finish() == [1, 1]
    cause = json.loads((lab.folder / "report.json").read_text())["root_cause"]
    assert cause["rank"] == 3 or (3 in cause["suspects"] and "not single out" in cause["what"])


@preloaded_torch
def test_a_released_rank_keeps_its_own_exit_code(lab):
    script = lab.torch_script(
        """
        if rank == 1:
            dist.destroy_process_group()
            sys.exit(9)
        dist.barrier()
        """,
    )
    assert lab.nodes(LONG_BARRIER, script).finish() == [9, 9]


@needs_recorder
@preloaded_torch
@pytest.mark.long
def test_waits_among_other_ranks_release_nobody(lab):
    script = lab.torch_script(
        """
        pair = dist.new_group([1, 2])
        if rank:
            time.sleep(4 if rank == 2 else 0)
            dist.all_reduce(torch.ones(1), group=pair)
            time.sleep(4 if rank == 2 else 0)
            (dist.send if rank == 2 else dist.recv)(torch.ones(1), 3 - rank)
        """,
    )
    job = lab.nodes(EVENTS, LONG_BARRIER, script, count=3)
    assert job.finish() == [0, 0, 0]
    assert max(job.times("rank arrived")) < min(job.times("rank released"))


@needs_recorder
@preloaded_torch
def test_a_collective_that_a_blocked_rank_will_never_join_fails_the_job(lab):
    job = lab.nodes(LONG_BARRIER, "--exit-timeout=600", CASES / "destroy_hang.py")
    assert job.finish() == [1, 1]
    assert "rank 1 on HOST: finished while rank 0 waited for it in all_reduce" in job.verdict
    assert "thread 'Thread-1 (wait)', blocked with no timeout" in job[1].output


@preloaded_torch
def test_subgroups_and_private_groups_pass_straight_through(lab):
    gate = lab.gate()
    script = lab.script(f"""
        import os, torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        if rank == 0:
            for address in ("env://", "tcp://127.0.0.1:{free_port()}"):
                dist.init_process_group("gloo", address, rank=0, world_size=1)
                dist.destroy_process_group()
        dist.init_process_group("gloo")
        group = dist.new_group([0, 1])
        if rank == 0:
            dist.destroy_process_group(group)
        open("{gate}", "rw"[rank]).close()
        dist.barrier()
    """)
    job = lab.nodes(LONG_BARRIER, script)
    assert job.finish() == [0, 0]
    assert_quiet(job)


@pytest.mark.skipif(TORCH < (2, 6), reason="it prefixes a rank's keys, and not the outsider's")
def test_a_group_of_the_jobs_size_with_other_members_passes_straight_through(lab):
    gate, address = lab.gate(), f"tcp://127.0.0.1:{free_port()}"
    join = f"""
        import torch.distributed as dist
        dist.init_process_group("gloo", "{address}", rank=SEAT, world_size=2)
        dist.barrier()
        dist.destroy_process_group()
    """
    outsider = lab.command(sys.executable, lab.script(join.replace("SEAT", "1"), "outsider.py"))
    lab.script(join.replace("SEAT", "0"), "guest.py")
    script = lab.script(f"""
        import os
        rank = int(os.environ["RANK"])
        if rank == 0:
            import guest
        open("{gate}", "rw"[rank]).close()
    """)
    assert lab.nodes(LONG_BARRIER, script).finish() == [0, 0]
    assert outsider.finish() == 0


@both_starts
def test_our_destroy_is_invisible_to_destructors(lab):
    script = lab.torch_script(
        """
        class Checkpointer:
            def __del__(self):
                print("late", dist.is_initialized(), dist.get_rank(), dist.get_world_size())
                dist.destroy_process_group()

        keep = Checkpointer()
        """,
    )
    job = lab.nodes(script)
    assert job.finish() == [0, 0]
    assert [run.lines for run in job] == [["late True 0 2"], ["late True 1 2"]]


@preloaded_torch
def test_our_destroy_is_bounded(lab):
    script = lab.torch_script("""
        def hang():
            print("destroying")
            time.sleep(600)

        dist.distributed_c10d.destroy_process_group = hang
        unflushed = open(f"result{rank}", "w")
        unflushed.write("kept")
    """)
    job = lab.nodes("--exit-timeout=600", script)
    assert job.finish() == [0, 0]
    assert "destroying" in job[0].output and "its destroy took over 10 s" in job[0].output
    assert (lab.folder / "result0").read_text() == "kept"


@both_starts
def test_init_destroy_and_init_again(lab):
    job = lab.nodes(LONG_BARRIER, CASES / "init_twice.py")
    assert job.finish() == [0, 0]
    assert job.output.count("MARK phase 1 done") == 2
    assert_quiet(job)


@both_starts
def test_a_healthy_rank_finalises_normally(lab):
    script = lab.torch_script("""
        unflushed = open(f"result{rank}", "w")
        unflushed.write("kept")

        class Witness:
            def __del__(self):
                print("finalising", sys.is_finalizing())

        witness = Witness()
    """)
    job = lab.nodes(script)
    assert job.finish() == [0, 0]
    assert job.output == "finalising True\n" * 2
    assert [(lab.folder / f"result{rank}").read_text() for rank in (0, 1)] == ["kept"] * 2


@both_starts
def test_children_never_wait_or_report_as_the_rank(lab):
    script = lab.script("""
        import multiprocessing, os, sys

        if __name__ == "__main__":
            for status in (5, 0):
                if not (child := os.fork()):
                    sys.exit(status)
                os.waitpid(child, 0)
            import torch.distributed as dist
            dist.init_process_group("gloo")
            for method in ("fork", "spawn"):
                child = multiprocessing.get_context(method).Process(target=sys.exit, args=(6,))
                child.start()
                child.join()
                print(method, child.exitcode)
    """)
    job = lab.nodes(EVENTS, LONG_BARRIER, script)
    assert job.finish() == [0, 0]
    assert len(job.times("rank arrived")) == 2
    assert job.output.count("fork 6") == job.output.count("spawn 6") == 2
