"""`safelaunch.elastic_launch`, beside torch's."""

import signal
import sys
import textwrap

import pytest

from harness import TORCH, line_of

HEADER = """
import multiprocessing, os, shutil, signal, sys, threading
import psutil, torch, torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
import safelaunch

def config(ranks=2, **more):
    meeting = {"rdzv_backend": "c10d", "rdzv_endpoint": "localhost:0", "run_id": "test"}
    return LaunchConfig(1, 1, ranks, **meeting | {"max_restarts": 0} | more)
"""


def call(lab, body, *flags):
    script = lab.script(HEADER + textwrap.dedent(body))
    return script, lab.command(sys.executable, *flags, script)


def test_it_returns_what_torchs_does_and_leaves_the_caller_alone(lab):
    _, run = call(
        lab,
        """
        class Sum(float):
            pass

        def train(start, text):
            dist.init_process_group("gloo")
            total = torch.tensor(start + dist.get_rank())
            dist.all_reduce(total)
            return Sum(total), text, os.environ.get("OMP_NUM_THREADS"), sys.argv, __name__

        def state():
            me, method = psutil.Process(), multiprocessing.get_start_method(allow_none=True)
            handlers = list(map(signal.getsignal, signal.valid_signals()))
            return handlers, me.children(), me.num_fds(), me.num_threads(), {**os.environ}, method

        if __name__ == "__main__":
            before = state()
            ours = safelaunch.elastic_launch(config(), train)(1.0, "rank ${local_rank}")
            assert safelaunch.elastic_launch(config(), "true")() == {0: None, 1: None}
            assert state() == before
            theirs = elastic_launch(last := config(), train)(1.0, "rank ${local_rank}")
            shutil.rmtree(last.logs_specs.root_log_dir)
            assert ours == theirs and type(ours[0][0]) is Sum, (ours, theirs)
            print("returned", {rank: value[:2] for rank, value in ours.items()})
    """,
    )
    assert run.finish() == 0 and run.notices == []
    assert "returned {0: (3.0, 'rank 0'), 1: (3.0, 'rank 1')}" in run.output


def test_values_come_only_from_the_attempt_that_succeeded(lab):
    lab.gate()
    _, run = call(
        lab,
        """
        def train():
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
                return sys.exit(0) if os.environ["RANK"] == "0" else "good"
            if os.environ["RANK"] == "0":
                atexit.register(lambda: open("gate", "w").close())
                return "of the failed attempt"
            open("gate").read()
            raise ValueError

        import atexit
        launch = safelaunch.elastic_launch(config(max_restarts=1, start_method="fork"), train)
        print("returned", launch())
    """,
    )
    assert run.finish() == 0 and "returned {0: None, 1: 'good'}" in run.lines


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("spawn", "-B -b -W error::BytesWarning -X utf8 -X faulthandler"),  # -O would compile torch
        pytest.param("fork", "-O -W ignore -X dev -X own=$1", marks=pytest.mark.long),
        pytest.param("spawn", "-I -OO", marks=pytest.mark.long),
    ],
)
def test_the_ranks_get_the_callers_flags_as_under_torch(lab, method, flags):
    _, run = call(
        lab,
        f"""
        def flags():
            return tuple(sys.flags), sorted(sys.warnoptions), sys._xoptions, __debug__

        if __name__ == "__main__":
            own = config(1, start_method="{method}", logs_specs=DefaultLogsSpecs("logs"))
            for launch in (safelaunch.elastic_launch, elastic_launch):
                print("flags", launch(own, flags)())
    """,
        *flags.split(),
    )
    assert run.finish() == 0
    ours, torchs = run.expect("(?m)^flags (.*)")
    assert ours == torchs


@pytest.mark.long
def test_a_failure_is_a_child_failed_error_that_names_the_cause(lab):
    script, run = call(
        lab,
        """
        def main():
            guilty = 1
            def train():  # a closure, which only a fork could run under torch
                dist.init_process_group("gloo")
                if dist.get_rank() == guilty:
                    threading.Event().wait()  # stalls
                dist.barrier()
            options = ["--hang-timeout", 5, "--preload", "torch"]
            safelaunch.elastic_launch(config(start_method="fork"), train, options=options)()
        try:
            main()
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            text = failure.message["extraInfo"]["py_callstack"]
            print("caught", error.name, rank, failure.local_rank, text)
    """,
    )
    assert run.finish() == 0
    (caught,) = run.expect("caught .*")
    assert (
        caught.startswith("caught train 1 1 rank 1 on ") and line_of(script, "# stalls") in caught
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
def test_the_ranks_can_save_when_the_caller_is_signalled(lab, number):
    _, run = call(
        lab,
        """
        code = "from signal import *; pthread_sigmask(SIG_BLOCK, [15]); print('ready')"
        launch = safelaunch.elastic_launch(config(), sys.executable)
        launch("-u", "-c", code + "; sigwait([15]); print('saved')")
    """,
    )
    run.expect("(?m)^ready", 2)
    run.signal(number)
    assert run.finish() == (1 if number == signal.SIGTERM else -number)
    assert run.lines.count("saved") == 2
    assert ("SignalException: Process" in run.output) == (number == signal.SIGTERM)


def test_what_cannot_work_is_refused(lab):
    _, run = call(
        lab,
        """
        def train(*_):
            pass

        if __name__ == "__main__":
            for entry, argument, options in [
                (train, multiprocessing.Queue(), []),
                (train, torch.ones(1).share_memory_(), []),
                ("true", "", ["--hang-timout=5"]),
                ("nosuch", "", []),
            ]:
                try:
                    own = config(logs_specs=DefaultLogsSpecs("logs"))
                    safelaunch.elastic_launch(own, entry, options=options)(argument)
                except (TypeError, ValueError, RuntimeError) as error:
                    print("refused:", error)
        safelaunch.elastic_launch(config(1), train)()  # which each rank would run too
    """,
    )
    assert run.finish() == 1
    queue, tensor, option, program = run.expect("refused: .*")
    assert "Queue objects" in queue and "shared memory" in tensor
    assert (
        "did you mean --hang-timeout?" in option
        and "nosuch is not an executable program" in program
    )
    assert 'put the launch under `if __name__ == "__main__":`' in run.notices[-1]


@pytest.mark.quick
def test_importing_safelaunch_loads_nothing_heavy(lab):
    run = lab.command(sys.executable, "-c", "import safelaunch, sys; print(*sys.modules)")
    assert run.finish() == 0
    assert {"torch", "zmq", "msgspec", "cloudpickle", "subprocess"}.isdisjoint(run.output.split())


@pytest.mark.skipif(TORCH < (2, 9), reason="it has no NUMA options")
def test_a_numa_binding_that_may_fail_does_not_stop_the_job(lab):
    lab.env["CUDA_VISIBLE_DEVICES"] = ""
    _, run = call(
        lab,
        """
        from torch.numa.binding import AffinityMode, NumaOptions
        numa = NumaOptions(AffinityMode.NODE, should_fall_back_if_binding_fails=True)
        safelaunch.elastic_launch(config(1, numa_options=numa), "echo")("ran")
        """,
    )
    assert run.finish() == 0 and "ran" in run.lines
    assert "the ranks run unbound" in run.output
