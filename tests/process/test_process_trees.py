"""Ranks in which several Pythons come and go, beneath a shell or a driver."""

import os
import signal
import sys

import pytest

from harness import Nodes, assert_quiet, line_of, without_torch

PYTHON = f"{sys.executable} -u"
STALL = """
    import queue
    dist.all_reduce(torch.ones(1))
    if rank == 1:
        queue.Queue().get()  # culprit
    dist.all_reduce(torch.ones(1))
"""
DRIVERS = {
    "subprocess": "subprocess.run([sys.executable, 'script.py'], env=dict(os.environ), check=True)",
    "exit code": "sys.exit(subprocess.call(f'{sys.executable} script.py; exit', shell=True))",
    "torch's spawn": "__import__('torch').multiprocessing.spawn(train)",
    "fork": "(child := get_context('fork').Process(target=train)).start(); child.join()",
    "spawn": "(child := get_context('spawn').Process(target=train)).start(); child.join()",
}


def shell(lab, commands, *options):
    return Nodes(
        [lab.launch("--nproc-per-node=2", *options, "--no-python", "bash", "-c", commands)]
    )


def drive(lab, how, *options):
    driver = f"""
        import os, runpy, subprocess, sys
        from multiprocessing import get_context

        def train(*_):
            runpy.run_path("script.py")

        if __name__ == "__main__":
            {DRIVERS[how]}
    """
    return Nodes([lab.launch("--nproc-per-node=2", *options, lab.script(driver, "driver.py"))])


@without_torch
def test_a_forgiven_error_is_not_the_cause(lab):
    lab.allow_any_time("diagnosis.ranks.pythons.AT_ONCE")
    fail = "import os, time; time.sleep(0 if int(os.environ['RANK']) else 600); raise ValueError(1)"
    job = shell(lab, f'{PYTHON} -c "import optional" || true; {PYTHON} -c "{fail}"; exit')
    assert job.finish() == [1]
    assert job.verdict.endswith("rank 1 on HOST: ValueError: 1")


@without_torch
def test_nor_is_a_monitors_error_or_crash(lab):
    helpers = f"{PYTHON} -c 'import ctypes; ctypes.string_at(0)'; {PYTHON} -c '1 / 0' & wait"
    job = shell(lab, f"[ $RANK = 0 ] && exec sleep 600; {helpers}; exit 3")
    assert job.finish() == [3]
    assert (
        job.verdict.endswith("rank 1 on HOST: exited with code 3") and "File" not in job.diagnosis
    )


@pytest.mark.parametrize(
    "before",
    [
        f"{PYTHON} -c 'while True: pass' &",
        f"while sleep 0.5; do {PYTHON} -c 'import safelaunch; safelaunch.heartbeat()'; done &",
        f"{PYTHON} -c pass;",
    ],
    ids=["busy monitor", "periodic monitor", "preparation"],
)
def test_the_python_that_has_joined_speaks_for_the_rank(lab, before):
    script = lab.torch_script(STALL)
    job = shell(lab, f"{before} {PYTHON} {script}; exit", "--hang-timeout=15")
    assert job.finish() == [1]
    assert "rank 1 on HOST" in job.verdict and f"idle at {script.parent}" in job.verdict
    assert line_of(script, "culprit") in job.verdict


@pytest.mark.parametrize("how", ["subprocess", "fork", "spawn"])
def test_a_stall_in_a_drivers_child_is_named(lab, how):
    script = lab.torch_script(STALL)
    job = drive(lab, how, "--hang-timeout=8")
    assert job.finish() == [1]
    assert "rank 1 on HOST" in job.verdict and line_of(script, "culprit") in job.verdict


def test_a_childs_collectives_are_progress(lab):
    lab.torch_script("for _ in range(20): time.sleep(0.5); dist.barrier()")
    job = drive(lab, "subprocess", "--hang-timeout=6")
    assert job.finish() == [0]
    assert not any("root cause" in each for each in job.notices)


@pytest.mark.parametrize("how", ["subprocess", "exit code"])
def test_a_driver_passes_its_childs_error_on(lab, how):
    script = lab.torch_script("""
        if rank == 1:
            raise ValueError("corrupt sample")
        dist.barrier()
    """)
    job = drive(lab, how)
    assert job.finish() == [1]
    assert job.verdict.endswith("rank 1 on HOST: ValueError: corrupt sample")
    assert f'{script.name}", line 7' in job.diagnosis


@pytest.mark.parametrize(
    ("how", "fault", "words"),
    [
        ("subprocess", "os.kill(os.getpid(), 9)", "died with <Signals.SIGKILL: 9>"),
        ("torch's spawn", "raise ValueError('corrupt sample')", "ValueError: corrupt sample"),
    ],
)
def test_a_drivers_own_error_may_say_more(lab, how, fault, words):
    lab.torch_script(f"if rank == 1: {fault}\ntime.sleep(600)")
    job = drive(lab, how)
    assert job.finish() == [1]
    assert "rank 1 on HOST" in job.verdict and words in job.verdict
    for torchs in lab.temp.glob("pytorch-errorfile-*"):
        torchs.unlink()


def test_a_wrapper_that_outlasts_its_training_is_still_the_one_blamed(lab):
    script = lab.torch_script("assert rank == 0, 'corrupt sample'; dist.barrier()")
    commands = f"{PYTHON} {script} || [ $RANK = 1 ] && sleep 600"
    job = shell(lab, commands, "--shutdown-timeout=1")
    assert job.finish() == [1]
    assert "rank 1 on HOST" in job.verdict and "corrupt sample" in job.verdict


@pytest.mark.parametrize("first", ["destroys", "skips the barrier"])
@pytest.mark.long
def test_a_second_training_has_its_barrier_too(lab, first):
    script = lab.torch_script("""
        dist.barrier()
        if sys.argv[1] == "skips the barrier" and rank == 0:
            os._exit(0)
        if sys.argv[1] == "second" and rank == 1:
            import signal
            print("lagging", os.getpid())
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.destroy_process_group()
        print("destroyed", sys.argv[1], rank)
    """)
    commands = f"{PYTHON} {script} '{first}' && {PYTHON} {script} second; exit"
    job = shell(lab, commands, "--barrier-timeout=600", "--event-log-handler=console")
    job[0].expect(r'"rank arrived".*"rank": ?0', count=2 if first == "destroys" else 1)
    job[0].expect(r"waiting for|waits for")
    assert "destroyed second" not in job.output
    os.kill(int(*job[0].expect(r"lagging (\d+)")), signal.SIGCONT)
    assert job.finish() == [0] and job.output.count("destroyed second") == 2


def test_a_deadlock_beneath_a_wrapper_is_reported_at_once(lab):
    script = lab.torch_script("dist.recv(torch.ones(1), src=1 - rank)")
    job = shell(lab, f"{PYTHON} {script} || true", "--hang-warning=600")
    job[0].expect("no proof of a deadlock, since rank 0 runs beneath a command")
    job[0].signal(signal.SIGTERM)
    assert job.finish() == [143]


def test_a_child_hears_that_it_should_stop(lab):
    lab.torch_script("""
        import safelaunch
        safelaunch.stop_requested()
        print("ready", flush=True)
        while not safelaunch.stop_requested():
            dist.barrier()
        print("saved")
    """)
    job = drive(lab, "subprocess")
    job[0].expect("ready", 2)
    job[0].signal(signal.SIGUSR1)
    assert job.finish() == [0] and job.output.count("saved") == 2


def test_a_child_with_a_group_of_its_own_is_left_alone(lab):
    lab.script("""
        import os, torch.distributed as dist
        dist.init_process_group("gloo", f"file://{os.getcwd()}/{os.getpid()}", rank=0, world_size=1)
        print("we have started:", "safelaunch_agent.rank.link" in __import__("sys").modules)
    """)
    job = drive(lab, "subprocess")
    assert job.finish() == [0] and job.output.count("we have started: False") == 2
    assert_quiet(job)
