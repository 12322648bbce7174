"""The smaller parts of torchrun's contract."""

import os
import signal
import socket
import sys
import urllib.request

import pytest

from harness import free_port, fresh_torch, without_torch

pytestmark = without_torch

SLEEP = "--no-python", "sh", "-c", "echo ready; exec sleep 600"


@fresh_torch
def test_the_file_timer_signals_only_what_overstays(lab):
    script = lab.script("""
        import os, signal, time
        from torch.distributed.elastic.timer import FileTimerClient, expires
        client = FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"], signal.SIGUSR2)
        with expires(after=1, scope="released", client=client):
            pass
        with expires(after=2, scope="step", client=client):
            time.sleep(600)
    """)
    run = lab.launch(script, env={"TORCHELASTIC_ENABLE_FILE_TIMER": "1"})
    assert run.finish() == 128 + signal.SIGUSR2
    assert "the timer 'step'" in run.notices[0]


@pytest.mark.quick
def test_the_health_check_port_answers(lab):
    port = free_port()
    run = lab.launch(*SLEEP, env={"TORCHELASTIC_HEALTH_CHECK_PORT": str(port)})
    run.expect("ready")
    socket.create_connection(("127.0.0.1", port)).close()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(f"http://127.0.0.1:{port}/").status == 200
    run.signal(signal.SIGTERM)
    assert run.finish() == 143


@pytest.mark.quick
def test_signals_to_handle_are_passed_on_and_stop_the_job(lab):
    trap = "trap 'echo got USR1; exit' USR1; (echo ready; exec sleep 600) & wait"
    run = lab.launch("--signals-to-handle=SIGUSR1,SIGNOPE", "--no-python", "sh", "-c", trap)
    run.expect("ready")
    run.signal(signal.SIGUSR1)
    assert run.finish() == 128 + signal.SIGUSR1
    assert "got USR1" in run.lines and "SIGNOPE is no signal" in run.notices[0]


@fresh_torch
def test_start_method_is_multiprocessings_default_under_run_path(lab):
    script = lab.script("import multiprocessing; print(multiprocessing.get_start_method())")
    run = lab.launch("--run-path", "--start-method=forkserver", script)
    assert (run.finish(), run.lines) == (0, ["forkserver"])


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--nproc-per-node=gpu", "torch sees none"),
        ("--nproc-per-node=xpu", "torch sees none"),
        ("--nproc-per-node=tpu", "cannot be 'tpu'"),
        ("--numa-binding=node", "needs a GPU for each"),
        ("--virtual-local-rank", "needs 1 GPUs"),
    ],
)
@fresh_torch
def test_options_that_need_devices_say_so(lab, option, words):
    run = lab.launch(option, *SLEEP, env={"CUDA_VISIBLE_DEVICES": ""})
    assert run.finish() == 2
    (line,) = run.lines
    assert words in line


@fresh_torch
def test_ranks_are_bound_to_their_cpus(lab):
    """The CPUs are handed in, since choosing them needs a GPU; test_numa.py covers the choice."""
    cpu = max(os.sched_getaffinity(0))
    launcher = lab.script(f"""
        from safelaunch.cli import devices
        from safelaunch.main import main
        devices.cpus_near_gpus = lambda mode, ranks: (frozenset([{cpu}]),)
        main()
    """)
    show = "--no-python", "grep", "Cpus_allowed_list", "/proc/self/status"
    run = lab.command(sys.executable, launcher, "--numa-binding=node", *show)
    assert (run.finish(), run.output.split()[1]) == (0, str(cpu))
