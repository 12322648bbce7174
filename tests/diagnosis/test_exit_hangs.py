"""Scripts that have ended, in processes that do not."""

import socket
import threading

import pytest

from harness import CASES, TORCH, assert_quiet, fresh_torch, without_torch

pytestmark = without_torch


@fresh_torch
def test_abandoned_loader(lab):
    job = lab.nodes("--exit-timeout=2", CASES / "abandoned_loader.py")
    assert job.finish() == [0, 0]
    for rank, run in enumerate(job):
        assert "thread 'prefetcher', blocked with no timeout" in run.output
        assert "ready.put(batch)" in run.output
        assert f"warning: ending rank {rank}" in run.output
    assert "Traceback" not in job.output


@fresh_torch
def test_background_upload(lab):
    job = lab.nodes("--exit-timeout=0.3", CASES / "background_upload.py", 6)
    assert job.finish() == [0, 0]
    assert "upload complete" in job.output
    assert_quiet(job)


@pytest.mark.parametrize("status", [0, 5])
def test_a_blocked_rank_is_flushed_runs_its_handlers_and_keeps_its_status(lab, status):
    script = lab.script(f"""
        import atexit, queue, sys, threading

        def write_results():
            with open("results", "w") as results:
                results.write("kept")
                queue.Queue().get()

        atexit.register(print, "handler ran")
        threading.Thread(target=write_results, name="writer").start()
        sys.exit({status})
    """)
    run = lab.launch("--exit-timeout=1", "--shutdown-timeout=600", script)
    assert run.finish() == status
    assert "thread 'writer'" in run.output and "handler ran" in run.output
    assert (lab.folder / "results").read_text() == "kept"


def test_a_poller_gets_ten_times_as_long(lab):
    script = lab.script("""
        import threading, time

        def poll():
            time.sleep(4)
            print("still here")
            while True:
                time.sleep(0.05)

        threading.Thread(target=poll).start()
    """)
    run = lab.launch("--exit-timeout=0.6", script)
    assert run.finish() == 95
    assert "still here" in run.output
    assert "once it has idled for 6 s" in run.output and "sleeping or polling" in run.output


@pytest.mark.quick
def test_a_child_that_holds_the_exit_is_shown_with_its_stack(lab):
    script = lab.script("""
        import multiprocessing, threading

        def serve_for_ever():
            threading.Event().wait()

        multiprocessing.get_context("fork").Process(target=serve_for_ever).start()
    """)
    run = lab.launch("--exit-timeout=1", script)
    assert run.finish() == 0
    assert "  child " in run.output and "in serve_for_ever" in run.output
    assert "Traceback" not in run.output


@pytest.mark.parametrize(
    "hang",
    [
        "atexit.register(threading.Event().wait)",
        "atexit.register(ctypes.CDLL(None).sigwait, bytes(128), bytes(8))",
        "atexit.register(ctypes.PyDLL(None).sigwait, bytes(128), bytes(8))",
        "keep = type('Stuck', (), {'__del__': threading.Event().wait})()",
    ],
    ids=["exit handler", "native call", "native call with the GIL", "destructor"],
)
def test_other_hangs_at_exit_are_ended(lab, hang):
    script = lab.script(f"import atexit, ctypes, threading; {hang}")
    run = lab.launch("--exit-timeout=0.3", script)
    assert run.finish() == 0
    assert "thread 'MainThread'" in run.output and "warning: ending rank 0" in run.output


@pytest.mark.skipif(TORCH < (2, 8), reason="its destroy does not wait for pending work")
@fresh_torch
def test_a_destroy_that_never_returns_to_the_script_is_no_success(lab):
    script = lab.torch_script("""
        dist.ProcessGroup.shutdown = lambda group: threading.Event().wait()
        dist.destroy_process_group()
        print("saving")
    """)
    job = lab.nodes("--exit-timeout=1", script)
    assert job.finish() == [1, 1]
    assert job.verdict.endswith("is stuck in destroy_process_group()")


@pytest.mark.parametrize(
    "work",
    [
        "sum(range(10**5))",
        "link.sendall(bytes(512)); time.sleep(0.1)",
        "subprocess.run('head -c 300000 /dev/zero > upload; sleep 0.2', shell=True)",
    ],
    ids=["cpu", "network", "children"],
)
def test_work_is_left_to_finish_even_while_another_rank_is_blocked_on_it(lab, work):
    with socket.create_server(("127.0.0.1", 0)) as server:

        def drain():
            with server.accept()[0] as connection:
                while connection.recv(65536):
                    pass

        threading.Thread(target=drain, daemon=True).start()
        gate = lab.gate()
        script = lab.script(f"""
            import os, socket, subprocess, threading, time
            gate = os.open("{gate}", os.O_RDWR)

            def work():
                link = socket.create_connection({server.getsockname()})
                end = time.monotonic() + 6
                while time.monotonic() < end:
                    {work}
                os.write(gate, b"x")

            def wait():
                print("got", os.read(gate, 1))

            threading.Thread(target=[work, wait][int(os.environ["RANK"])]).start()
        """)
        job = lab.nodes("--exit-timeout=0.2", script)
        assert job.finish() == [0, 0]
    assert "got b'x'" in job.output and "warning" not in job.output
